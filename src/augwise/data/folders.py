"""The old path of augwise.data.sources.folders."""

import sys

from augwise.data.sources import folders

sys.modules[__name__] = folders
