"""What a fitted model remembers of its files, so that an image gets the same pixels alone as in any folder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

from augwise.data.choices import ReadChoices, TileSide
from augwise.data.pixels import PixelRange
from augwise.data.region import Region
from augwise.errors import InputError

_TWELVE_BIT_WHITE = 4095
_TWELVE_TO_SIXTEEN_BITS = 16
# Images that never get brighter than this may be measurements in some unit, rather than pictures of 16 bits.
_FOURTEEN_BIT_WHITE = 16383
# A new image may be this many times darker than the darkest fitted one, and still be of the same kind.
_DARKER_BY = 2


class OtherDepth(BaseModel):
    """A uint16 image whose largest value is over `above` and at most `up_to` is first multiplied by `gain`."""

    model_config = ConfigDict(frozen=True)

    above: float
    up_to: float
    gain: float

    @classmethod
    def beside(cls, lowest_peak: float, highest_peak: float) -> OtherDepth | None:
        """Cameras write 12 bits into 16-bit files either scaled up or as they are, and the file does not say which.

        If every fitted image used the 16 bits, a far darker one that fits into 12 is taken for the other kind.
        """
        if lowest_peak <= _TWELVE_BIT_WHITE or highest_peak <= _FOURTEEN_BIT_WHITE:
            return None
        darkest = lowest_peak / _DARKER_BY
        return cls(
            above=darkest / _TWELVE_TO_SIXTEEN_BITS,
            up_to=min(darkest, _TWELVE_BIT_WHITE),
            gain=_TWELVE_TO_SIXTEEN_BITS,
        )


class Reading(BaseModel):
    """How the files that a model was fitted on were read. The defaults stand for a file that does not say."""

    model_config = ConfigDict(frozen=True)

    # The channel counts that the files had, which need not be the encoder's.
    channels: tuple[int, ...] = ()
    # The deepest type among them.
    dtype: Literal["uint8", "uint16", "float32"] | None = None
    # A classifier knows its own kind of image only, while an encoder converts any other.
    refuses_other_channels: bool = False
    # The --read choices that decide pixels, as they are typed.
    choices: str = ""
    # The keys of --read that were not given, and whose defaults shaped some of the files.
    defaults: tuple[str, ...] = ()
    other_depth: OtherDepth | None = None
    # Some had 8 bits and others more. Then an image that fits into 8 bits has them, whatever type it comes in.
    eight_bits: bool = False
    # Before format version 4, a classifier of 8-bit images guessed the white of each deeper one.
    guesses_white: bool = True
    # Their median short side, which the tiles of a scene then get.
    side: int | None = None
    # What --read tile was, if it was given.
    tile: TileSide | None = None
    # Whether a slide's bare glass was among the tiles. Before format version 4 it always was.
    glass: Literal["keep", "skip"] | None = "keep"
    # Whether --read pages was all, and what --read frames was.
    all_pages: bool = False
    frames: int | None = None
    # The --group that they had, if it is one that any paths may hold.
    grouping: str | None = None
    # Their values were measurements, and not a sensor's counts, so a new file's scale and offset are applied.
    measured: bool = False
    # The value that most of them declared for no data.
    nodata: float | None = None
    # What --ignore named. It is blanked before an image is shrunk, so nothing of it reaches a model.
    ignore: Region | None = None

    def for_listing(self, given: ReadChoices) -> ReadChoices:
        """A classifier is given the kind of image that it knows: with glass or without, and a band alone or joined.

        Any model is given a stack's pages if it was fitted on those.
        """
        if given.pages is None and given.frames is None:
            given = given.model_copy(update={"pages": "all" if self.all_pages else None, "frames": self.frames})
        if not self.refuses_other_channels:
            return given
        bands = "separate" if self.channels == (1,) else given.bands
        return given.model_copy(update={"glass": given.glass or self.glass, "bands": bands})

    def applied_to(self, given: ReadChoices) -> ReadChoices:
        """The stored choices, and those of the user's that do not conflict with them."""
        stored = ReadChoices.parse(self.choices).of_pixels()
        asked = given.of_pixels() | ({"pages": "all"} if given.pages == "all" and "pages" in stored else {})
        for key, value in asked.items():
            if key in self.defaults or str(stored.get(key, value)) != str(value):
                fitted = f"with --read {key}={stored[key]}" if key in stored else f"without --read {key}"
                raise InputError(
                    f"--read {key}={value} conflicts with the model, whose images were read {fitted}. "
                    "Leave the flag out, or fit a new model with it."
                )
        return given.model_copy(update=stored)


@dataclass(frozen=True)
class Conversion:
    """From files to a model's pixels. What it leaves open, the folder at hand decides."""

    channels: int | None = None
    value_range: PixelRange | None = None
    reading: Reading | None = None
    # Decoding a large JPEG at a fraction of its size is faster, but an exported model is given all its pixels.
    whole_jpegs: bool = False
    # What becomes white in a deep image if there is no range. "measured": the folder's own percentile. "fixed": 65535,
    # or 1 in floats. "usual": as "fixed", but floats that leave 0..1 are measured. "guessed": see `guesses_white`.
    white: Literal["measured", "fixed", "usual", "guessed"] = "measured"

    def applied_to(self, given: ReadChoices) -> ReadChoices:
        if self.reading is not None:
            given = self.reading.applied_to(given)
        return given.model_copy(update={"jpeg": "whole"}) if self.whole_jpegs and given.jpeg is None else given

    @property
    def fitted(self) -> bool:
        """Whether no image's values depend on the images beside it."""
        return self.value_range is not None or self.white in ("fixed", "guessed")
