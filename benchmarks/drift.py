"""How often drift is reported, and which images are unfamiliar: python benchmarks/drift.py DATA_FOLDER OUT_FOLDER

A classifier is fitted on each set's training images. Folders of several sizes are then drawn from its test images, as
they are, after each change, with a change to a third of them, and with a frozen camera.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from new_images import CHANGES, HELD_OUT, arrays, balanced_accuracy, changed, fit, read

from augwise.drift.detection import detect_drift
from augwise.drift.reference import HARMLESS_COST
from augwise.sources import open_catalog

SETS = ["blood", "eurosat", "flowers", "cifar10", "mnist", "kolektor"]
HARMFUL = 0.1
DRAWS = 10
STRONG_TINT = (1.6, 0.9, 0.55)


def unchanged_folders(test, random):
    """By kind, the rows of each folder."""
    count = len(test.labels)
    names = np.unique(test.labels)
    sizes = [size for size in (30, 100, 500) if size <= count]
    folders = {"same shares": [random.permutation(count)[:size] for size in sizes for _ in range(DRAWS)]}
    folders["other shares"] = []
    for size in (30, 100) * DRAWS:
        chances = random.dirichlet(np.full(len(names), 0.5))[names.searchsorted(test.labels)] + 1e-9
        folders["other shares"].append(random.choice(count, min(size, count // 3), False, chances / chances.sum()))
    one_class = [np.flatnonzero(test.labels == name) for name in names]
    folders["one class"] = [rows for rows in one_class if len(rows) >= 30]
    if test.parts is not None:
        parts = np.unique(test.parts)
        draws = (random.choice(parts, 4, replace=False) for _ in range(2 * DRAWS))
        folders["same shares"] += [np.flatnonzero(np.isin(test.parts, some)) for some in draws]
    return folders


def blank_and_noise(side):
    random = np.random.RandomState(0)
    colours = [(0, 0, 0), (255, 255, 255), (128, 128, 128), *random.randint(0, 256, (7, 3))]
    blank = [np.full((side, side, 3), colour) for colour in colours]
    uniform = [random.randint(0, 256, (side, side, bands)).repeat(3 // bands, axis=2) for bands in (1, 3) * 3]
    faint = [random.normal(level, spread, (side, side, 3)) for level in (10, 128, 240) for spread in (2, 10, 40)]
    return np.stack([*blank, *uniform, *faint]).clip(0, 255).astype(np.uint8)


def frozen_frames(pixels, noise):
    """Thirty shots of one picture, each with the sensor's noise."""
    return (
        (pixels + np.random.RandomState(0).normal(0, noise, (30, *pixels.shape))).round().clip(0, 255).astype(np.uint8)
    )


def measure(name, tests, arguments):
    test = tests[name]
    train = read(arguments.data, name, "train", arguments.fitted)
    shipped = fit(arguments.model, arguments.size, train, arguments.labels, arguments.out / name)
    reference = shipped.classifier.reference
    random = np.random.RandomState(0)

    def detected(found, rows):
        return detect_drift(reference, *(each[rows] for each in found)).detected

    def mixed(part, count, others):
        """The check of a folder with the first `count` images of `part`, and so many unchanged `others`."""
        pairs = zip(part, clean, strict=True)
        return detect_drift(reference, *(torch.cat([own[:count], rest[len(rest) - others :]]) for own, rest in pairs))

    def arrays_of(pixels):
        return arrays(shipped, open_catalog(pixels))

    def accuracy(found):
        answers = np.array(shipped.classes)[found[2][: arguments.changed].argmax(dim=1)]
        return balanced_accuracy(answers, test.labels[: arguments.changed])

    def unfamiliar(found):
        return reference.unfamiliar(*found[:2]).float().mean().item()

    clean = arrays_of(test.pixels)
    alarms = {kind: [detected(clean, rows) for rows in each] for kind, each in unchanged_folders(test, random).items()}
    reported = {"tuned on": [], "held out": []}
    counted = {"a third with a harmful change": [], "changes that cost under 4 points": []}
    print(f"\n{name}: {accuracy(clean):.0%} right, from {len(train.labels)} images")
    for change in arguments.changes:
        kept = arguments.out / name / f"{change}.pt"
        if not kept.exists():
            torch.save(arrays_of(changed(test.pixels[: arguments.changed], change)), kept)
        found = torch.load(kept)
        count = len(found[0])
        cost = accuracy(clean) - accuracy(found)
        small = [detected(found, random.permutation(count)[:30]) for _ in range(DRAWS)]
        large = [detected(found, random.permutation(count)[:size]) for size in (60, 100, 150, count)]
        if cost > HARMFUL:
            reported["held out" if change in HELD_OUT else "tuned on"].append((np.mean(small), np.mean(large)))
            counted["a third with a harmful change"].append(mixed(found, 33, 66).detected)
        whole = detect_drift(reference, *found)
        if cost < HARMLESS_COST:
            counted["changes that cost under 4 points"].append(whole.detected)
        said = " ".join(whole.causes[:1] or whole.notes)
        print(f"  {change:<21} costs {100 * cost:3.0f}  reported {np.mean(small):4.0%} {np.mean(large):4.0%}  {said}")

    tinted = arrays_of((test.pixels[:33] * STRONG_TINT).clip(0, 255).astype(np.uint8))
    counted["a third strongly tinted"] = [mixed(tinted, count, 2 * count).detected for count in (10, 33)]
    shots = [arrays_of(frozen_frames(test.pixels[row], noise)) for row, noise in enumerate((0, 2, 8))]
    shots.append(arrays_of(frozen_frames(np.zeros_like(test.pixels[0]), 0)))
    counted["frozen, and named so"] = [mixed(each, 30, 0).codes == ["frozen"] for each in shots]
    counted["frozen for a tenth, and named so"] = [mixed(each, 10, 90).codes == ["frozen"] for each in shots]
    print("  reported:", ", ".join(f"{kind} {sum(each)} of {len(each)}" for kind, each in counted.items()))

    junk = arrays_of(blank_and_noise(test.pixels.shape[1]))
    others = {other: unfamiliar(arrays_of(tests[other].pixels[:100])) for other in tests if other != name}
    print("  false alarms:", ", ".join(f"{kind} {sum(each)} of {len(each)}" for kind, each in alarms.items()))
    print(f"  unfamiliar: own {unfamiliar(clean):.1%}, blank and noise {unfamiliar(junk):.0%},", end=" ")
    print(", ".join(f"{other} {share:.0%}" for other, share in others.items()), flush=True)
    return {f"unchanged, {kind}": each for kind, each in alarms.items()} | counted, reported


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--size", type=int)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--changes", nargs="*", default=list(CHANGES))
    parser.add_argument("--fitted", type=int, default=1000, help="images that are fitted on")
    parser.add_argument("--labels", type=int, default=300, help="of which so many have a label")
    parser.add_argument("--changed", type=int, default=200, help="test images that each change is applied to")
    arguments = parser.parse_args()

    tests = {name: read(arguments.data, name, "test", 600) for name in SETS}
    results = [measure(name, tests, arguments) for name in arguments.sets]
    print("\nAll sets")
    for kind in results[0][0]:
        alarms = [alarm for found, _ in results for alarm in found[kind]]
        print(f"  {kind}: {sum(alarms)} of {len(alarms)} folders reported")
    for kind in results[0][1]:
        harmful = [shares for _, found in results for shares in found[kind]]
        if harmful:
            small, large = np.mean(harmful, axis=0)
            print(f"  {len(harmful)} harmful changes, {kind}: {small:.1%} of folders of 30, {large:.1%} of larger ones")


if __name__ == "__main__":
    main()
