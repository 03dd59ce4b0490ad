"""What an encoder kept and lost, and why. It returns typed results and prints nothing."""
