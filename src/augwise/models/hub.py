"""Files of pretrained models from the Hugging Face Hub. What is already on this machine needs no connection."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from augwise.errors import ModelUnavailableError
from augwise.progress import Progress, amount

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_SECONDS_TO_ANSWER = 10  # then the machine is taken to be offline
_NOTABLE_BYTES = 1_000_000  # a smaller download is over before it could be announced
_BUSY = (429, 500, 502, 503, 504)  # answers that mean "ask again later"
_WAITS = (1, 2, 4, 8, 16)  # seconds before each further try, unless the hub names a time
_LONGEST_WAIT = 300  # the hub counts requests in windows of five minutes


class OfflineError(ModelUnavailableError):
    """The hub gave no answer at all."""


def cached(model: str, name: str) -> Path | None:
    """The file, if it is on this machine already. `model` is NAME or NAME@REVISION."""
    found = _look_up(model, name)
    return Path(found) if isinstance(found, str) else None


def files_in(folder: Path | None) -> list[Path]:
    """A model's folder and files. In the hub's cache, also those that say which revision is the latest."""
    if folder is None:
        return []
    return [folder, *filter(Path.is_file, [*folder.iterdir(), *folder.parent.parent.glob("refs/*")])]


def fetch(model: str, name: str, progress: Progress) -> Path | None:
    """The file's place on this machine, or None if the model has no such file."""
    if _look_up(model, name) is not None:  # the cache also remembers which files do not exist
        return cached(model, name)
    waits = iter(_WAITS)
    while True:
        try:
            return _download(model, name, progress)
        except Exception as error:  # the HTTP client and the disk fail in their own ways
            response = _response(error)
            if response is not None and response.status_code == 404 and "X-Error-Code" not in response.headers:
                return None  # as a mirror says it
            wait = next(waits, None)
            if response is None or response.status_code not in _BUSY or wait is None:
                raise _explained(model, error) from None
            asked = response.headers.get("Retry-After", "")
            wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait
            progress.say(f"huggingface.co is busy ({response.status_code}). Trying again in {wait} s.")
            time.sleep(wait)


def _name_and_revision(model: str) -> tuple[str, str | None]:
    repository, _, revision = model.partition("@")
    return repository, revision or None


def _look_up(model: str, name: str) -> object:
    from huggingface_hub import errors, try_to_load_from_cache

    repository, revision = _name_and_revision(model)
    try:
        return try_to_load_from_cache(repository, name, revision=revision)
    except errors.HFValidationError as error:
        raise _explained(model, error) from None


def _download(model: str, name: str, progress: Progress) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub import errors, utils

    repository, revision = _name_and_revision(model)
    try:
        url = hub.hf_hub_url(repository, name, revision=revision)
        size = hub.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER).size or 0
    except errors.RemoteEntryNotFoundError:
        size = 0  # the download fails too, but notes that in the cache
    if size > _NOTABLE_BYTES:
        progress.say(f"Downloading {model} ({amount(size)}) from huggingface.co. This is needed only once.")
    had_bars = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    finally:
        if had_bars:
            utils.enable_progress_bars()


def _response(error: BaseException) -> Any:
    """The hub's answer, which a failed download keeps in the error that caused it."""
    response = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if response is None else response


def _explained(model: str, error: Exception) -> ModelUnavailableError:
    from huggingface_hub import constants, errors

    repository, revision = _name_and_revision(model)
    if isinstance(error, errors.GatedRepoError):
        return ModelUnavailableError(
            f"{repository} is a gated model. Request access at https://huggingface.co/{repository}, "
            "and once it is granted, log in with `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelUnavailableError(
            f"{repository} has no revision '{revision}'. Give one of its branches, tags or commits, or leave it out."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelUnavailableError(
            f"{repository} is no folder here, and no public model on huggingface.co. Check the name. "
            "For a private model, log in with `hf auth login`."
        )
    response = _response(error)
    if response is not None and response.status_code in _BUSY:
        return ModelUnavailableError(
            f"Cannot download {model}: huggingface.co is still busy ({response.status_code}). Try again in a few "
            "minutes. It allows more requests once you log in with `hf auth login`."
        )
    cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    arguments = f"{repository} --revision {revision}" if revision else repository
    kind = OfflineError if response is None else ModelUnavailableError
    return kind(
        f"Cannot download {model}: {cause}. On a machine with a connection, run `hf download {arguments} "
        f"--local-dir FOLDER`, copy FOLDER here and give it as the model. Or put the hub's own copy in "
        f"{constants.HF_HUB_CACHE}."
    )
