"""`--read`: the user's word on what the files leave open."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from augwise.errors import InputError, validated

ReadOption = str | Sequence[str] | Mapping[str, object] | None
SMALLEST_TILE = 16
LARGEST_TILE = 4096
TileSide = Annotated[int, Field(ge=SMALLEST_TILE, le=LARGEST_TILE)] | Literal["none"]


class ReadChoices(BaseModel):
    """What is None is decided from the data."""

    model_config = ConfigDict(frozen=True)

    task: Literal["multiclass", "multilabel"] | None = None
    folders: Literal["classes"] | None = None
    masks: Literal["keep"] | None = None
    holdout: Literal["fixed", "balanced"] | None = None
    spelling: Literal["exact"] | None = None
    paths: Literal["loose"] | None = None
    rules: Literal["0.1"] | None = None
    tile: TileSide | None = None
    glass: Literal["keep", "skip"] | None = None
    bands: Literal["separate"] | None = None
    frames: Annotated[int, Field(ge=1)] | None = None
    # The values that become black and white in images deeper than 8 bits: LOW:HIGH, or LOW:HIGH/LOW:HIGH by channel.
    range: str | None = None
    # The rest decide what a file decodes to.
    alpha: Literal["transparency", "band"] | None = None
    pages: Literal["first", "middle", "max", "channels", "all"] | None = None
    nodata: float | Literal["none"] | None = None
    scale: Literal["apply", "ignore"] | None = None
    icc: Literal["ignore"] | None = None
    jpeg: Literal["whole", "draft"] | None = None

    @classmethod
    def parse(cls, given: ReadOption) -> ReadChoices:
        """From `"pages=max,alpha=band"`, several such strings, or a dict."""
        if not isinstance(given, Mapping):
            text = given if isinstance(given, str) else ",".join(given or ())
            pairs = [re.split(r"\s*=\s*", pair.strip().lower()) for pair in text.split(",") if pair.strip()]
            if any(len(pair) != 2 for pair in pairs):
                raise InputError(f"Cannot understand --read {text}. Write KEY=VALUE, as in --read pages=max.")
            given = dict(pairs)
        return validated(cls, given, "--read key")

    def __str__(self) -> str:
        """As `parse` takes it."""
        return ",".join(f"{key}={value}" for key, value in self.model_dump(exclude_none=True).items())

    def suffix(self) -> str:
        """For the name of a cache, which holds the pixels of one way of reading."""
        return "".join(f" ({key}={value})" for key, value in self.of_pixels().items())

    def of_pixels(self) -> dict[str, object]:
        """Those that were made, and change what a file decodes to."""
        keys = {"alpha", "nodata", "scale", "icc", "jpeg"} | ({"pages"} if self.whole_stack else set())
        return self.model_dump(include=keys, exclude_none=True)

    @property
    def whole_stack(self) -> str | None:
        """How a stack becomes one image. `pages=all` says which images there are, and changes none's pixels."""
        return None if self.pages == "all" else self.pages
