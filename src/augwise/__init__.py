"""Contrastive self-supervised learning on your own images.

The names in `__all__` are the public interface; everything else may change. They load on first use,
so that importing the package, and `augwise --help`, do not wait for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from augwise._version import __version__

if TYPE_CHECKING:
    from augwise import losses, theory
    from augwise.errors import AugwiseError, InputError
    from augwise.experiments.reproduce import reproduce
    from augwise.models.encoder import Encoder, load
    from augwise.views.custom import register_op
    from augwise.views.policy import Policy
    from augwise.workflows.advise import advise
    from augwise.workflows.cache import cache
    from augwise.workflows.compare import compare
    from augwise.workflows.demo import demo
    from augwise.workflows.diagnose import diagnose
    from augwise.workflows.embed import embed
    from augwise.workflows.evaluate import evaluate
    from augwise.workflows.export import export
    from augwise.workflows.inspect import inspect
    from augwise.workflows.predict import predict
    from augwise.workflows.preview import preview
    from augwise.workflows.train import train

__all__ = [
    "AugwiseError",
    "Encoder",
    "InputError",
    "Policy",
    "__version__",
    "advise",
    "cache",
    "compare",
    "demo",
    "diagnose",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "load",
    "losses",
    "predict",
    "preview",
    "register_op",
    "reproduce",
    "theory",
    "train",
]

_VERBS = (
    *("advise", "cache", "compare", "demo", "diagnose", "embed", "evaluate", "export", "inspect", "predict"),
    *("preview", "train"),
)
_HOMES = {
    "AugwiseError": "errors",
    "InputError": "errors",
    "Encoder": "models.encoder",
    "load": "models.encoder",
    "Policy": "views.policy",
    "register_op": "views.custom",
    "reproduce": "experiments.reproduce",
    **{verb: f"workflows.{verb}" for verb in _VERBS},
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'augwise' has no attribute '{name}'")
    if name in _HOMES:
        return getattr(import_module(f"augwise.{_HOMES[name]}"), name)
    return import_module(f"augwise.{name}")


def __dir__() -> list[str]:
    return __all__
