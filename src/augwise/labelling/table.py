"""Until its callers use augwise.data.labels.table."""

from augwise.data.labels.findings import Names
from augwise.data.labels.table import LabelRow as Entry
from augwise.data.labels.table import LabelTable

__all__ = ["Entry", "LiveTable", "Names"]


class LiveTable(LabelTable):
    def __new__(cls, *arguments: object) -> LabelTable:  # type: ignore[misc]
        return LabelTable.open(*arguments)  # type: ignore[arg-type]
