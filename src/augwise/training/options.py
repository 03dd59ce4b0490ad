"""What a user can set for a run, from keywords, flags or a TOML file. None means: choose for me."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from augwise.data.choices import ReadChoices
from augwise.errors import unknown, validated
from augwise.models.spec import Frame
from augwise.sources import label_files
from augwise.storage.files import STORED, read_toml
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE, OpNames
from augwise.views.policy import AUTO, Policy

OPTIMIZERS = ("muon", "sgd", "lars", "adamw")
PRECISIONS = ("float32", "bfloat16", "float16")

Size = Annotated[int, Field(ge=SMALLEST_SIZE, le=LARGEST_SIZE)]
Positive = Annotated[float, Field(gt=0)]
Width = Annotated[int, Field(ge=4, le=65536)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: str = "simclr"
    policy: str = AUTO
    teacher: str | None = None
    native_crops: Size | None = None
    backbone: str | None = None
    stem: Literal["small", "standard"] | None = None
    pooling: Literal["power", "mean"] | None = None
    init: str | None = None
    size: Size | None = None
    frame: Frame | None = None
    view_sizes: Annotated[tuple[Size, ...], Field(min_length=1)] | None = None
    epochs: Annotated[int, Field(ge=1)] | None = None
    minutes: Positive | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    optimizer: str | None = None
    lr: Positive | None = None
    schedule: Literal["cosine", "drops"] = "cosine"
    weight_decay: Annotated[float, Field(ge=0)] | None = None

    # Each method takes some of these.
    views: Annotated[int, Field(ge=2, le=64)] | None = None
    local_views: Annotated[int, Field(ge=0, le=64)] | None = None
    preselect: bool | None = None
    heads: OpNames | None = None
    share: OpNames | None = None
    temperature: Positive | None = None
    queue_size: Annotated[int, Field(ge=1, le=2**20)] | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    redundancy_weight: Positive | None = None
    head_width: Width | None = None
    head_dim: Width | None = None

    labels: str | tuple[str, ...] | None = None
    target: str | None = None
    group: str | None = None
    strict: bool = False
    read: str | None = None
    k: Annotated[int, Field(ge=1)] = 20
    device: str | None = None
    devices: Annotated[int, Field(ge=1, le=256)] = 1
    micro_batch: Annotated[int, Field(ge=2)] | None = None
    precision: str | None = None
    compile: bool = False
    tensorboard: bool = False
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30.0

    @field_validator("policy", mode="before")
    @classmethod
    def _spelt_out(cls, policy: object, info: ValidationInfo) -> object:
        if info.context == STORED or not isinstance(policy, str | os.PathLike | Policy):
            return policy
        return AUTO if str(policy).strip().lower() == AUTO else str(Policy.parse(policy))

    @field_validator("init", "teacher", "device", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> str | None:
        return None if value is None else str(value)

    @field_validator("labels", mode="before")
    @classmethod
    def _one_or_several(cls, labels: Any) -> object:
        files = label_files(labels) if isinstance(labels, str | os.PathLike | list | tuple | None) else [labels]
        return files[0] if len(files) == 1 else tuple(files) or None

    @field_validator("read", mode="before")
    @classmethod
    def _as_pairs(cls, read: Any) -> str | None:
        return str(ReadChoices.parse(read)) or None

    @field_validator("view_sizes", mode="before")
    @classmethod
    def _split(cls, sizes: object) -> object:
        return sizes.split(",") if isinstance(sizes, str) else [sizes] if isinstance(sizes, int) else sizes

    @model_validator(mode="before")
    @classmethod
    def _pretrained_backbone(cls, values: Any) -> Any:
        """A MODEL given as `--backbone` is another way to write `--init`. No backbone's own name has a : or a /."""
        if isinstance(values, dict) and {":", "/"} & set(str(values.get("backbone"))) and not values.get("init"):
            return values | {"init": values["backbone"], "backbone": None}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs is not None and self.minutes is not None:
            raise ValueError("--epochs and --minutes both set the length of the run. Give one of them.")
        if self.native_crops and self.view_sizes:
            raise ValueError("--native-crops and --view-sizes both set the size of a view. Give one of them.")
        for kind, choices in (("optimizer", OPTIMIZERS), ("precision", PRECISIONS)):
            if (name := getattr(self, kind)) not in (None, *choices):
                raise unknown(kind, name, choices)
        return self


METHOD_OPTIONS = (
    *("views", "preselect", "heads", "share", "temperature", "queue_size", "momentum", "redundancy_weight"),
    *("local_views", "head_width", "head_dim"),
)
# These say where and how a run is carried out or scored, so they may change when it resumes.
INCIDENTAL_OPTIONS = (
    "strict",
    "k",
    "device",
    "devices",
    "micro_batch",
    "precision",
    "compile",
    "tensorboard",
    "checkpoint_seconds",
)


def read_options(config: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> Options:
    """Keywords win over the file. `model_fields_set` tells which options the user gave."""
    given = {name: value for name, value in keywords.items() if value is not None or name not in Options.model_fields}
    from_file = _read_config(Path(config).expanduser()) if config is not None else {}
    if given.keys() & {"epochs", "minutes"}:
        from_file = {name: value for name, value in from_file.items() if name not in ("epochs", "minutes")}
    return validated(Options, from_file | given, "option")


def _read_config(path: Path) -> dict[str, Any]:
    values = {name.replace("-", "_"): value for name, value in read_toml(path, "config").items()}
    for name in values.keys() - Options.model_fields.keys():
        raise unknown(f"key in {path}:", name, Options.model_fields)
    return values


def flag(option: str) -> str:
    return "--" + option.rstrip("_").replace("_", "-")
