"""The old path of augwise.data.sources.named."""

import sys

from augwise.data.sources import named
from augwise.data.sources.named import NAMED as NAMED

sys.modules[__name__] = named
