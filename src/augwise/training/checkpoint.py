"""Everything that a trainer needs to go on, in one atomic file."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from augwise.models.weights import load_weights
from augwise.storage.tensors import read_tensors, write_tensors
from augwise.training.trainer import Trainer


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    steps: int = 0
    seconds: float = 0.0
    seconds_waited: float = 0.0  # for data


State = tuple[dict[str, torch.Tensor], dict[str, Any]]


def save_checkpoint(path: Path, trainer: Trainer, position: Position) -> None:
    write_tensors(path, "checkpoint", *state_of(trainer, position))


def load_checkpoint(path: Path, trainer: Trainer) -> Position:
    return restore(trainer, read_tensors(path, "checkpoint"), path)


def state_of(trainer: Trainer, position: Position) -> State:
    tensors = {f"method/{name}": tensor for name, tensor in trainer.method.state_dict().items()}
    for name, parameter in trainer.method.named_parameters():
        for optimizer in trainer.optimizers:
            for slot, value in optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer/{name}/{slot}"] = value
    info = {"position": asdict(position), "scaler": trainer.scaler.state_dict()}
    return {name: tensor.cpu() for name, tensor in tensors.items()}, info


def restore(trainer: Trainer, state: State, path: Path) -> Position:
    tensors, info = state
    weights = {key.removeprefix("method/"): tensor for key, tensor in tensors.items() if key.startswith("method/")}
    load_weights(trainer.method, weights, path, "Start again with --overwrite.")

    parameters = dict(trainer.method.named_parameters())
    owners = {p: optimizer for optimizer in trainer.optimizers for g in optimizer.param_groups for p in g["params"]}
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, name, slot = key.split("/")
            parameter = parameters[name]
            # Fused optimisers read a slot in its parameter's memory layout.
            same_shape = value.shape == parameter.shape
            restored = torch.empty_like(parameter).copy_(value) if same_shape else value.to(parameter.device)
            owners[parameter].state[parameter][slot] = restored
    if trainer.replay:
        trainer.replay.forget()
    if info["scaler"]:
        trainer.scaler.load_state_dict(info["scaler"])
    return Position(**info["position"])


def read_projector(path: Path) -> dict[str, torch.Tensor]:
    prefix, (tensors, _) = "method/projector.", read_tensors(path, "checkpoint")
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
