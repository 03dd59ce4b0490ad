from augwise.data.parts import GROUPINGS

__all__ = ["GROUPINGS"]
