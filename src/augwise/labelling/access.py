"""The secret in the page's address, without which other users of this machine could read the images."""

from __future__ import annotations

import hashlib
import os
import secrets
from pathlib import Path

from augwise.progress import Progress
from augwise.storage.scratch import cache_home

_BYTES = 16
_OWNER_ONLY = 0o600


def token_for(table: Path, progress: Progress) -> str:
    """The same at every start, so that an open page carries on. It is not kept beside the table, which gets shared."""
    file = cache_home() / "tokens" / hashlib.sha256(os.fsencode(table)).hexdigest()[:16]
    new = secrets.token_hex(_BYTES)
    try:
        cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(mode=0o700, exist_ok=True)
        file.touch(_OWNER_ONLY)
        stored = file.read_bytes()
        if len(stored) == len(new) and stored.isalnum():
            return stored.decode()
        file.write_bytes(new.encode())
    except OSError:
        progress.notice(
            f"Nothing can be kept in {cache_home()}, so the page gets another address at each start. "
            "Set AUGWISE_CACHE to a folder that you can write to."
        )
    return new
