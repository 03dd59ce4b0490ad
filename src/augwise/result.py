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
        """A run that an earlier release finished has its notices without codes."""
        notices = list(values["notices"])
        codes = values.get("notice_codes") or [getattr(notice, "code", "other") for notice in notices]
        return values | {"notices": notices, "notice_codes": codes}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A field that is None is left out."""
        return self.model_dump(mode="json", exclude_none=True)
