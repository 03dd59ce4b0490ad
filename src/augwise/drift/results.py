"""What the test for drift finds, as it is reported."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel

from augwise.progress import Notice


class Drift(BaseModel):
    """Whether new images differ from those that were fitted on.

    Attributes
    ----------
    detected : bool
        They differ, in a way that the classifier is not known to withstand. Its expected accuracy does not hold.
    causes : list of str
        How they differ, in sentences. It is empty unless drift was detected.
    codes : list of str
        For each cause: "frozen", "unfamiliar", "looks", "embeddings", "stronger", "known-change" or "class-shares".
    notes : list of str
        What is no cause for alarm, such as other class shares or a change that the classifier withstands, or why the
        images could not be checked.
    checked : bool
        False if there were too few images to tell, or if the classifier has no description of its images.
    """

    detected: bool = False
    causes: list[str] = []
    codes: list[str] = []
    notes: list[str] = []
    checked: bool = True

    @classmethod
    def because(cls, causes: Sequence[Notice]) -> Drift:
        return cls(detected=True, causes=[str(cause) for cause in causes], codes=[cause.code for cause in causes])

    @classmethod
    def unchecked(cls) -> Drift:
        """For a classifier that an earlier version saved."""
        note = (
            "This classifier holds no description of the images that it was fitted on, so it cannot check whether "
            "these have changed. Fit it again on its labels to get that check."
        )
        return cls(checked=False, notes=[note])
