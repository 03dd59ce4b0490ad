"""From a folder of unlabelled images to a classifier that you can ship, by contrastive self-supervised learning.

The names in `__all__` are the public interface; everything else may change. They load on first use,
so that importing the package, and `augwise --help`, do not wait for torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from augwise._version import __version__

if TYPE_CHECKING:
    from augwise import losses, theory
    from augwise.api.adapt import adapt
    from augwise.api.advise import advise
    from augwise.api.anomalies import anomalies
    from augwise.api.cache import cache
    from augwise.api.compare import compare
    from augwise.api.demo import demo
    from augwise.api.diagnose import diagnose
    from augwise.api.embed import embed
    from augwise.api.evaluate import evaluate
    from augwise.api.explore import explore
    from augwise.api.export import export
    from augwise.api.finetune import finetune
    from augwise.api.inspect import inspect
    from augwise.api.label import label
    from augwise.api.load import load
    from augwise.api.predict import predict
    from augwise.api.preview import preview
    from augwise.api.segment import segment
    from augwise.api.suggest import suggest
    from augwise.api.train import train
    from augwise.classifiers.estimator import FewLabelClassifier
    from augwise.errors import AugwiseError, InputError
    from augwise.experiments.reproduce import reproduce
    from augwise.models.encoder import Encoder
    from augwise.views.custom import register_op
    from augwise.views.policy import Policy

__all__ = [
    "AugwiseError",
    "Encoder",
    "FewLabelClassifier",
    "InputError",
    "Policy",
    "__version__",
    "adapt",
    "advise",
    "anomalies",
    "cache",
    "compare",
    "demo",
    "diagnose",
    "embed",
    "evaluate",
    "explore",
    "export",
    "finetune",
    "inspect",
    "label",
    "load",
    "losses",
    "predict",
    "preview",
    "register_op",
    "reproduce",
    "segment",
    "suggest",
    "theory",
    "train",
]

# The other names are verbs, each in its own file of `api`.
_HOMES = {
    "AugwiseError": "errors",
    "InputError": "errors",
    "Encoder": "models.encoder",
    "FewLabelClassifier": "classifiers.estimator",
    "Policy": "views.policy",
    "register_op": "views.custom",
    "reproduce": "experiments.reproduce",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'augwise' has no attribute '{name}'")
    if name in ("losses", "theory"):
        return import_module(f"augwise.{name}")
    return getattr(import_module(f"augwise.{_home_of(name)}"), name)


def _home_of(name: str) -> str:
    return _HOMES.get(name, f"api.{name}")


def __dir__() -> list[str]:
    return __all__
