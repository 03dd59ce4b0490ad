"""Which spellings are of one class, and which names mean that there is no label."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from augwise.data.catalog import Catalog, Vocabulary
from augwise.errors import InputError, listing
from augwise.labels.text import trimmed
from augwise.progress import Notice
from augwise.storage.tables import plain_text

# Those with a # are what a spreadsheet shows for a formula that failed.
MISSING = {"", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#ref!", "#value!", "#name?", "#num!", "#null!"}
# CVAT, FiftyOne and Roboflow export the images that nobody has tagged under such names.
_UNTAGGED = re.compile(r"_?(no[ _-]?label|un(labell?ed|tagged|annotated)|not[ _-]?labell?ed)", re.IGNORECASE)
# A spelling is a slip if another is this many times as common.
_STRAY_RATIO = 4

Uses = Mapping[str, Counter[str]]  # for each spelling, how many images of each split have it


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", trimmed(text)).split())


def without_decimal_zero(text: str) -> str:
    """A column of class numbers with gaps comes back from pandas as 1.0, or from a German spreadsheet as 1,0."""
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", text)


def loosely(name: str) -> str:
    """What is left of a name whatever a spreadsheet or a hasty typist has done to it."""
    return without_decimal_zero(without_case(name)).lstrip("0")


def _same_text(name: str) -> str:
    return without_decimal_zero(tidy(name))


def without_case(name: str) -> str:
    return tidy(unicodedata.normalize("NFKC", name).casefold().replace("_", " "))


def _is_a_letter(name: str) -> bool:
    """Where the classes are letters, A and a are two."""
    return len(name) == 1 and name.isalpha()


def cell_reader(vocabulary: Vocabulary | None) -> Callable[[str], str | None]:
    """From a column's cell to its value, or None if it has none."""
    exact = {tidy(name): name for name in vocabulary.classes} if vocabulary else {}

    def value(cell: str) -> str | None:
        text = plain_text(cell)
        if vocabulary and text in vocabulary.classes:
            return text
        if tidy(text) in exact:
            return exact[tidy(text)]
        if cell.casefold() in MISSING:
            return None
        return tidy(text) if vocabulary else _same_text(text)

    return value


def class_name(typed: str, known: Collection[str]) -> str:
    """A name that the user has typed, in the spelling of a class that is known."""
    if typed in known:
        return typed
    name = tidy(typed)
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InputError("A class's name needs a visible character, and no control character. Choose another name.")
    return _known_spelling(name, known)


def _known_spelling(name: str, known: Collection[str]) -> str:
    if name in known:
        return name
    loose = tidy if _is_a_letter(name) else without_case
    return next((each for each in known if loose(each) == loose(name)), name)


def with_known_spellings(catalog: Catalog, classes: Collection[str]) -> Catalog:
    """The target's names as a saved classifier spells its `classes`: `forest` becomes `Forest`, and `1.0` becomes `1`.

    A name stays if the labels have the classifier's spelling too, since they have then been found to be two classes.
    """
    target = catalog.target_name
    if target is None or catalog.choices.spelling:
        return catalog
    column = catalog.columns[target]
    findings = catalog.findings
    given = {name for names in findings for name in names or ()} if findings else set(filter(None, column))
    unused = {_same_text(name): name for name in classes if name not in given}
    matches = ((name, unused.get(_known_spelling(_same_text(name), unused))) for name in sorted(given - set(classes)))
    usual = {name: match for name, match in matches if match}
    if not usual:
        return catalog
    if findings is None:
        catalog = replace(catalog, columns=catalog.columns | {target: [n and usual.get(n, n) for n in column]})
    else:
        catalog = replace(catalog, findings=[_respelt(names, usual) for names in findings])
    return catalog.with_notices(*_spelling_notices(target, usual))


def _respelt(names: tuple[str, ...] | None, usual: Mapping[str, str]) -> tuple[str, ...] | None:
    return names and tuple(sorted({usual.get(name, name) for name in names}))


def without_untagged(catalog: Catalog) -> Catalog:
    """A class such as `no_label` holds the images that have none."""
    target = catalog.target_name
    if target is None or catalog.choices.spelling or catalog.choices.folders:
        return catalog
    column = catalog.columns[target]
    names = set(filter(None, column))
    untagged = set(filter(_UNTAGGED.fullmatch, names)) - catalog.vocabularies.get(target, Vocabulary()).classes
    # Beside `label` or `torn_label`, it is a bottle that lacks one.
    if not untagged or any("label" in name.casefold() for name in names - untagged):
        return catalog
    labels = [None if name in untagged else name for name in column]
    splits = [
        "unlabeled" if name in untagged and split == "train" else split
        for name, split in zip(column, catalog.splits, strict=True)
    ]
    columns = catalog.columns | {target: labels} if any(labels) else {}
    count = sum(name in untagged for name in column)
    return replace(catalog, columns=columns, splits=splits).with_notices(
        Notice(
            "untagged",
            f"The {count:,} images under {listing(sorted(untagged))} are read as unlabelled. "
            "If that is a class, give --read spelling=exact.",
        )
    )


def with_spellings_joined(catalog: Catalog) -> Catalog:
    """A stray spelling joins its class. Two that are both common stay apart, and are named."""
    notices: list[Notice] = []

    def respelling(column: str, names: Iterable[Collection[str]]) -> dict[str, str]:
        uses: dict[str, Counter[str]] = defaultdict(Counter)
        for (own, split), count in Counter(zip(names, catalog.splits, strict=True)).items():
            for name in own:
                uses[name][split] += count
        usual = {name: name for name in uses}
        if not catalog.choices.spelling:
            usual = _usual_spellings(uses, catalog.vocabularies.get(column, Vocabulary()).classes)
        notices.extend(_spelling_notices(column, usual))
        return usual

    def respelt(column: str, values: list[str | None]) -> list[str | None]:
        usual = respelling(column, ((value,) if value else () for value in values))
        return [value and usual[value] for value in values]

    columns = dict(catalog.columns)
    findings = catalog.findings
    for column, values in catalog.columns.items():
        if findings is not None and column == catalog.target_name:
            usual = respelling(column, (names or () for names in findings))
            findings = [_respelt(names, usual) for names in findings]
        else:
            columns[column] = respelt(column, values)
    groups = catalog.groups and respelt(catalog.group_name or "group", catalog.groups)
    return replace(catalog, columns=columns, findings=findings, groups=groups).with_notices(*notices)


def _usual_spellings(uses: Uses, known: Collection[str]) -> dict[str, str]:
    """For each spelling, the one that it is read as."""
    usual = {}
    joined: dict[str, Counter[str]] = defaultdict(Counter)
    for family in _families(uses, _same_text):
        first = _commonest(family, uses, known)
        for name in family:
            if name in known:
                usual[name] = name
            else:
                usual[name] = first if first in known else first.strip() or first
            joined[usual[name]].update(uses[name])
    strays = {}
    for family in _families(joined, without_case):
        first = _commonest(family, joined, known)
        for name in family:
            if name not in known and not _is_a_letter(name) and _is_stray(joined[name], joined[first]):
                strays[name] = first
    return {name: strays.get(spelling, spelling) for name, spelling in usual.items()}


def _families(names: Iterable[str], key: Callable[[str], str]) -> Iterable[list[str]]:
    families = defaultdict(list)
    for name in sorted(names):
        families[key(name)].append(name)
    return families.values()


def _commonest(family: list[str], uses: Uses, known: Collection[str]) -> str:
    return max(family, key=lambda name: (name in known, uses[name]["train"] > 0, uses[name].total()))


def _is_stray(own: Counter[str], usual: Counter[str]) -> bool:
    """It is rare, or only the folder of another split is spelt so."""
    rare = own.total() * _STRAY_RATIO <= usual.total() or own.total() == 1 < usual.total()
    return rare or own.keys().isdisjoint(usual)


def _spelling_notices(column: str, usual: Mapping[str, str]) -> list[Notice]:
    notices = []
    changes = [f"'{name}' as '{spelling}'" for name, spelling in sorted(usual.items()) if name != spelling]
    if changes:
        joined = f"In '{column}', other spellings join their class: {listing(changes)}."
        notices.append(Notice("spellings-joined", f"{joined} To keep them apart, give --read spelling=exact."))
    twins = [name for family in _families(set(usual.values()), loosely) if len(family) > 1 for name in family]
    if twins:
        apart = f"In '{column}', these differ only in case or zeros, and count as different: {listing(twins)}."
        notices.append(Notice("spellings-apart", apart))
    return notices
