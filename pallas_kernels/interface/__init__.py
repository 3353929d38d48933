"""Types that `jmoe` shares with the kernels. No module here imports Pallas."""
