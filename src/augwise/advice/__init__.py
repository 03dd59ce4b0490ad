"""Which policy and method suit a data set, before any training. It returns typed results and prints nothing."""
