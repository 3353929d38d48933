"""`jmoe-train`: a byte-level Mixture-of-Experts transformer, and a loop that trains it."""
