"""What routers and experts share."""
