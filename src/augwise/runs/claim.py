"""How `train` and `adapt` take a run folder: to go on with the run in it, or to start a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from augwise.data.catalog import Catalog
from augwise.data.choices import ReadChoices, ReadOption
from augwise.errors import InputError
from augwise.progress import Progress
from augwise.sources import source_fingerprint
from augwise.storage.run import RunFolder
from augwise.training.options import flag

_FIRST_RELEASES = "0.1.0"  # both of them


@dataclass
class Claim:
    """A resumed run is locked at once. A new one is locked by `begin`, once all that can be refused has passed."""

    folder: RunFolder
    record_file: Path  # which of the folder's files says what the run is
    resuming: bool
    overwrite: bool
    _held: ExitStack

    def protect(self, model: str | None, option: str) -> None:
        """Refuse to start a new run in the folder that holds the model to start from."""
        if model is None or self.resuming:
            return
        place = RunFolder(model).path.resolve()
        if self.folder.path.resolve() in (place, place.parent):
            raise InputError(f"--overwrite would delete the weights of {option} {model}. Choose another --out.")

    def begin(self) -> None:
        """From here on the folder is written to."""
        if not self.resuming:
            self._held.enter_context(self.folder.locked())
            self.folder.check_unclaimed(self.overwrite)  # another process may have come first
            self.folder.clear(but=self.record_file)
        self.folder.remove_partial_files()


@contextmanager
def claim(folder: RunFolder, record_file: Path, resume: bool, overwrite: bool, progress: Progress) -> Iterator[Claim]:
    folder.check_usable(resume, overwrite)
    resuming = resume and record_file.exists()
    with ExitStack() as held:
        if resuming:
            held.enter_context(folder.locked())
        else:
            folder.check_unclaimed(overwrite)
            if resume:
                progress.say(f"There is no run in {folder.path} to resume, so a new one starts.")
        try:
            yield Claim(folder, record_file, resuming, overwrite, held)
        except KeyboardInterrupt:
            progress.say("Stopped. What is finished is kept. To go on, give the command again with --resume.")
            raise


def require_same_options(given: Mapping[str, Any], asked: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """An option that is given to a resumed run must be what the run was `asked`, or what it has `chosen` itself."""
    differences = []
    for name, value in given.items():
        own = chosen.get(name, asked[name])
        if value not in (None, asked[name], own):
            differences.append(f"{flag(name)} is {'not set' if own is None else own} in the run, not {value}")
    if differences:
        raise InputError(
            f"Cannot resume with other settings: {'; '.join(differences)}. "
            "Leave those options out, or start a new run with another --out."
        )


def catalog_as_recorded(open_data: Callable[[str | None], Catalog], group: str | None, fingerprint: str) -> Catalog:
    """`open_data` takes the group. A run goes on without one if it began before its column was known as a group."""
    catalog = open_data(group)
    if group is None and catalog.groups is not None and source_fingerprint(catalog) != fingerprint:
        return open_data("none")
    return catalog


def read_as_recorded(read: ReadOption, release: str) -> ReadOption:
    """The reading choices under which a run's data gets the groups and the splits that it had in that release."""
    if release != _FIRST_RELEASES:
        return read
    return str(ReadChoices.parse(read).model_copy(update={"rules": "0.1"}))
