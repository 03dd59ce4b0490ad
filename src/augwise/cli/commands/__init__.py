"""One file per command: its flags, and its result as lines. None imports anything heavy, so `--help` is quick."""
