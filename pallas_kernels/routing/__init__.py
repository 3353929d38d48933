"""Top-k, routing weights and the sort by expert, with no tensor-core or cluster instructions."""
