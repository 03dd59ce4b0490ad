"""The program that a `VerbProcess` starts."""

import sys
from functools import partial
from pathlib import Path

import augwise
from augwise.processes import answer_call

if __name__ == "__main__":
    sys.exit(answer_call(Path(sys.argv[1]), int(sys.argv[2]), partial(getattr, augwise)))
