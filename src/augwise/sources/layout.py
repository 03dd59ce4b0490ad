"""What the levels of a folder mean: wrappers, splits and classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from augwise.data.catalog import SPLIT_NAMES
from augwise.data.names import is_plain, mentions_masks, split_in, telling_words, words
from augwise.errors import listing
from augwise.progress import Notice

Levels = tuple[str, ...]
# A wrapper may have this share of stray images beside it, such as a cover picture.
_STRAY_SHARE = 0.15
_LITERALLY = "To take the first level for the classes, give --read folders=classes."


@dataclass
class Layout:
    places: dict[Levels, tuple[str, str | None]] = field(default_factory=dict)  # each folder's split and class
    wrappers: list[str] = field(default_factory=list)
    splits: dict[str, str] = field(default_factory=dict)  # by the folder's name
    outside: list[Levels] = field(default_factory=list)  # in no split
    depth: int = 0  # of the splits
    products: dict[Levels, str] = field(default_factory=dict)

    def find_products(self) -> None:
        """In MVTec's gasket/train/good/ and gasket/test/dent/, a product comes first and the class last."""
        last = self.depth + 2
        if any(len(levels) < last for levels in self.places):
            return
        classes = {levels: levels[last] if len(levels) > last else None for levels in self.places}
        trained = {classes[levels] for levels, (split, _) in self.places.items() if split == "train"}
        if len(trained) == 1 and trained < _names_at(self.places, last):
            self.products = {levels: levels[self.depth] for levels in self.places}
            self.places = {levels: (split, classes[levels]) for levels, (split, _) in self.places.items()}

    def in_words(self) -> str:
        parts = []
        if self.wrappers:
            parts.append(f"looking inside {listing((name + '/' for name in self.wrappers), 4)}")
        if self.splits:
            parts.append(", ".join(f"{name}/ is {split}" for name, split in sorted(self.splits.items())))
        if self.products:
            parts.append(f"one folder for each product ({listing(sorted(set(self.products.values())))})")
        has_classes = any(label for _, label in self.places.values())
        parts.append("one folder for each class" if has_classes else "no class folders")
        return "; ".join(parts)

    def notices(self) -> list[Notice]:
        guessed = self.wrappers or any(name.lower() not in SPLIT_NAMES for name in self.splits)
        return [Notice("layout", f"The folders are read so: {self.in_words()}. {_LITERALLY}")] if guessed else []


def understand(counts: Mapping[Levels, int], root: str, literally: bool) -> Layout:
    """`counts` are of the images directly in each folder. `root` is DATA's own name, which a wrapper often repeats."""
    layout = Layout()
    inner = dict(counts) if literally else _inside_wrappers(counts, root, layout)
    depth = layout.depth
    layout.splits = {} if literally else _splits(inner, depth)
    has_splits = bool(layout.splits)
    layout.splits |= {name: "unlabeled" for name in _names_at(inner, depth) if _is_unlabeled(name)}

    within = {} if literally or layout.splits else _splits_within_classes(inner, depth)
    if within:
        layout.places |= {levels: (within[levels[depth + 1]], levels[depth]) for levels in inner}
        layout.splits = {f"*/{name}": split for name, split in within.items()}
        layout.find_products()
        return layout

    by_split: dict[str | None, dict[Levels, int]] = {}  # by the name of the split's folder
    for levels, count in inner.items():
        name = levels[depth] if len(levels) > depth and levels[depth] in layout.splits else None
        by_split.setdefault(name, {})[levels] = count
    if has_splits:
        layout.outside = list(by_split.pop(None, ()))
        layout.places |= dict.fromkeys(layout.outside, ("unlabeled", None))
    for name, folders in by_split.items():
        split = layout.splits[name] if name else "train"
        class_depth = _class_depth(name, by_split, layout) if name else depth
        has_classes = split != "unlabeled" and (literally or not _are_parts(_names_at(folders, class_depth)))
        for levels in folders:
            labelled = has_classes and len(levels) > class_depth
            layout.places[levels] = (split, levels[class_depth] if labelled else None)
    return layout


def _inside_wrappers(counts: Mapping[Levels, int], root: str, layout: Layout) -> dict[Levels, int]:
    """The folders within them. `layout` gains the wrappers, and the stray images beside them."""
    inner = dict(counts)
    parent = root
    while wrapper := _wrapper(inner, layout.depth, parent):
        layout.wrappers = ["/".join([*layout.wrappers, wrapper])]
        for levels in list(inner):
            if levels[layout.depth : layout.depth + 1] != (wrapper,):
                layout.places[levels] = ("unlabeled" if len(levels) > layout.depth else "train", None)
                del inner[levels]
        layout.depth += 1
        parent = wrapper
    return inner


def _names_at(folders: Collection[Levels], depth: int) -> set[str]:
    return {levels[depth] for levels in folders if len(levels) > depth}


def _is_unlabeled(name: str) -> bool:
    return not telling_words(name) and not {"unlabeled", "unlabelled"}.isdisjoint(words(name))


def _are_parts(names: Collection[str]) -> bool:
    """Such as images_001/ and images_002/, into which a download was cut."""
    stems = {tuple(words(name)) for name in names}
    numbered = all(any(map(str.isdigit, name)) for name in names)
    return len(stems) == 1 and numbered and not {"images", "part", "shard"}.isdisjoint(stems.pop())


def _wrapper(counts: Mapping[Levels, int], depth: int, parent: str) -> str | None:
    """The one folder at this depth, unless it is a class or the training split."""
    names = {name for name in _names_at(counts, depth) if not _is_unlabeled(name)}
    if len(names) != 1:
        return None
    name = names.pop()
    if name.lower() == "train" or _share_above(counts, depth + 1) > _STRAY_SHARE:
        return None
    inside = {levels: count for levels, count in counts.items() if levels[depth : depth + 1] == (name,)}
    says_nothing = is_plain(name) or name == parent or (split_in(name) and not telling_words(name))
    return name if says_nothing or _share_above(inside, depth + 2) <= _STRAY_SHARE else None


def _share_above(counts: Mapping[Levels, int], length: int) -> float:
    return sum(count for levels, count in counts.items() if len(levels) < length) / sum(counts.values())


def _splits(counts: Mapping[Levels, int], depth: int) -> dict[str, str]:
    """By the folder's name, or nothing if the folders are classes. `seg_train` needs a `seg_test` to be a split."""
    names = _names_at(counts, depth)
    exact = {name: SPLIT_NAMES[name.lower()] for name in names if name.lower() in SPLIT_NAMES}
    spelt = {name: split for name in sorted(names) if (split := split_in(name)) and split not in exact.values()}
    stems = Counter(telling_words(name) for name in spelt)
    common = next((stem for stem, count in stems.most_common(1) if count > 1), ())
    found = exact | {name: split for name, split in spelt.items() if telling_words(name) in ((), common)}
    if "train" in exact.values():  # pred/ beside it may as well hold results
        found = {name: split for name, split in found.items() if split != "unlabeled" or _is_unlabeled(name)}
    sides = set(found.values()) - {"unlabeled"}
    others = names - found.keys()
    flat = not any(len(levels) > depth + 1 and found.get(levels[depth]) == "train" for levels in counts)
    # There may be several sets for scoring, such as test_public/ and test_private/, and none of them is learnt from.
    scored = {
        name: split for name in others if (split := split_in(name)) in ("val", "test") and not mentions_masks(name)
    }
    if "train" in exact.values():
        is_a_class = len(sides) == 1 and flat and len(others) > max(1, len(scored))  # among bus, car and ship
        return {} if is_a_class else found | scored
    if "train" in sides and not flat:
        sides |= set(scored.values())
    return found | scored if len(sides) > 1 and not (others and flat) else {}


def _splits_within_classes(counts: Mapping[Levels, int], depth: int) -> dict[str, str]:
    """As in cats/train/ and cats/test/, if every image lies so."""
    found = _splits(counts, depth + 1)
    whole = all(len(levels) > depth + 1 and levels[depth + 1] in found for levels in counts)
    return found if whole and len(set(found.values())) > 1 and "unlabeled" not in found.values() else {}


def _class_depth(name: str, by_split: Mapping[str | None, Mapping[Levels, int]], layout: Layout) -> int:
    """Below a split's own wrappers, as in seg_train/seg_train/ and train/images/."""
    folders = by_split[name]
    depth = layout.depth + 1
    while len(names := _names_at(folders, depth)) == 1 and _share_above(folders, depth + 1) <= _STRAY_SHARE:
        only = names.pop()
        elsewhere = [_names_at(each, depth) for each in by_split.values()]
        if any(only in each and len(each) > 1 for each in elsewhere):
            break  # a class, the only one that this split has
        everywhere = all(len(each) <= 1 for each in elsewhere) and _share_above(folders, depth + 2) <= _STRAY_SHARE
        if not (everywhere or is_plain(only) or split_in(only) == layout.splits[name]):
            break
        layout.wrappers.append(f"{name}/{only}")
        depth += 1
    return depth
