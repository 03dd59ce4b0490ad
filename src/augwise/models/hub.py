"""Files of pretrained models from the Hugging Face Hub. What is already on this machine needs no connection."""

from __future__ import annotations

from pathlib import Path

from augwise.errors import ModelUnavailableError
from augwise.progress import Progress, amount

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_SECONDS_TO_ANSWER, _NOTABLE_BYTES = 10, 1_000_000


def fetch(repository: str, name: str, progress: Progress) -> Path | None:
    """The file's place on this machine, or None if the model has no such file."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        cached = hub.try_to_load_from_cache(repository, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_SECONDS_TO_ANSWER).size or 0
        if size > _NOTABLE_BYTES:
            progress.say(f"Downloading {repository} ({amount(size)}) from huggingface.co. This is needed only once.")
        with hub.utils.disable_progress_bars():
            return Path(hub.hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelUnavailableError(
            f"{repository} is no folder here, and no public model on huggingface.co. Check the name. "
            "For a private or gated model, log in with `hf auth login`."
        ) from None
    except Exception as error:  # the HTTP client and the disk fail in their own ways
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise ModelUnavailableError(
            f"Cannot download {repository}: {cause}. On a machine with a connection, run `hf download {repository} "
            f"--local-dir FOLDER`, copy FOLDER here and give it as the model. Or put the hub's own copy in "
            f"{hub.constants.HF_HUB_CACHE}."
        ) from None
