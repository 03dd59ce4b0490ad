from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    """What a verb returns."""

    model_config = ConfigDict(frozen=True)

    notices: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A field that is None is left out."""
        return self.model_dump(mode="json", exclude_none=True)
