from augwise.data.originals import FULL_SIZE, Originals

__all__ = ["FULL_SIZE", "Originals"]
