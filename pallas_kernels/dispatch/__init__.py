"""Dispatch and combine. They use no tensor-core or cluster instructions."""
