from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Result(BaseModel):
    """What a verb returns."""

    model_config = ConfigDict(frozen=True)

    notices: Sequence[str]  # always a list
    notice_codes: list[str] = Field(default_factory=list)  # one for each notice, for programs to go by

    @model_validator(mode="before")
    @classmethod
    def _with_codes(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A finished run keeps its notices as plain text."""
        codes = [getattr(notice, "code", "from-the-run") for notice in values["notices"]]
        return {"notice_codes": codes} | values | {"notices": list(values["notices"])}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A field that is None is left out."""
        return self.model_dump(mode="json", exclude_none=True)
