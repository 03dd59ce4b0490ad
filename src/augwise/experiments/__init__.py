"""The three papers' tables as lists of runs, and `reproduce`, which carries them out."""
