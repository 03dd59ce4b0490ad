"""Ops that users write themselves, as a function of torch tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import create_model
from torch import Tensor

from augwise.errors import InputError, unknown
from augwise.views.ops import GROUPS, OPS, Fraction, Op
from augwise.views.policy import PRESETS
from augwise.views.renderers.torch.pixel_ops import PIXEL_OPS, Step

_NUMBERS = 8


class CustomOp(Op):
    numbers_per_view = _NUMBERS
    has_kernel = False
    parameters: ClassVar[tuple[str, ...]] = ()

    def _fill(self, rows: np.ndarray, uniform: np.ndarray, shapes: np.ndarray) -> None:
        rows["random"] = np.moveaxis(uniform, 0, -1)
        rows["parameters"] = [getattr(self, name) for name in self.parameters]


def register_op(
    name: str,
    function: Callable[..., Tensor],
    *,
    after: str = "noise",
    p: float = 0.5,
    channels: int | None = None,
    **parameters: float,
) -> None:
    """Add an augmentation op of your own, until Python exits.

    Policies, LooC's heads, the advisor and the diagnosis then know it by its name.

    Parameters
    ----------
    name : str
        Small letters, digits and underscores.
    function : callable
        It is called as `function(views, random, **parameters)`, with floats 0..1 [N,C,S,S] and uniform numbers [N,8],
        and returns changed views of the same shape. It must take all its randomness from `random`, because that is
        how a resumed run repeats it and how LooC shares it between views.
    after : str
        The op that it follows.
    p : float
        The probability that it applies to a view, unless a policy gives another.
    channels : int, optional
        Leave the op out for images that have any other number of channels.
    **parameters : float
        Its own settings with their defaults, which a policy may change. Each keeps the type of its default.

    Examples
    --------
    >>> def glare(views, random, strength):
    ...     return views + strength * random[:, 0, None, None, None]
    >>> augwise.register_op("glare", glare, after="jitter", strength=0.3)
    >>> policy = augwise.Policy.parse("standard+glare(strength=0.2)")
    """
    _check(name, after, p, parameters)
    fields: dict = {key: (type(value), value) for key, value in parameters.items()} | {"p": (Fraction, p)}
    op = create_model(name, __base__=CustomOp, **fields)
    op.name, op.parameters = name, tuple(parameters)
    op.channels = Op.channels if channels is None else range(channels, channels + 1)
    op.row = np.dtype(
        [("on", np.bool_), ("random", np.float32, (_NUMBERS,)), ("parameters", float, (len(parameters),))]
    )

    def steps(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
        values = zip(parameters.items(), rows["parameters"][0].tolist(), strict=True)
        given = {key: type(default)(value) for (key, default), value in values}
        yield Step(partial(change, given), [rows["random"]])

    def change(given: dict[str, float], views: Tensor, random: Tensor) -> Tensor:
        try:
            changed = function(views, random, **given)
        except Exception as error:
            raise InputError(
                f"The op '{name}' failed on views of shape {list(views.shape)}: {error}. Mend it, or register it "
                "with the channels that it takes."
            ) from error
        if not isinstance(changed, Tensor) or changed.shape != views.shape:
            raise InputError(f"The op '{name}' must return a tensor of the shape it was given, {list(views.shape)}.")
        return changed.to(views.dtype).clamp(0, 1)

    order = [item for item in OPS.items() if item[0] != name]
    order.insert([known for known, _ in order].index(after) + 1, (name, op))
    OPS.clear()
    OPS.update(order)
    PIXEL_OPS[name] = steps


def _check(name: str, after: str, p: float, parameters: dict[str, float]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"An op cannot be named '{name}'. Use small letters, digits and underscores.")
    if name in (*PRESETS, *GROUPS, "auto", "colour") or not issubclass(OPS.get(name, CustomOp), CustomOp):
        raise InputError(f"augwise has its own '{name}'. Choose another name.")
    # The crop, the flips and the quarter turns are one step, which nothing can come between.
    if after not in (places := [op for op in OPS if op != name and (op == "rotate" or op in PIXEL_OPS)]):
        raise unknown("place for an op:", after, places)
    if not 0 <= p <= 1:
        raise InputError(f"p cannot be {p!r}. Give a probability from 0 to 1.")
    for key, value in parameters.items():
        if hasattr(CustomOp, key) or key in ("name", "random", "views") or not isinstance(value, int | float):
            raise InputError(f"The op '{name}' cannot have the parameter {key}={value!r}. Rename it, or give a number.")
