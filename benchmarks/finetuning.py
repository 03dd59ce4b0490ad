"""`finetune` beside `predict` and ordinary fine-tuning: python benchmarks/finetuning.py MODEL DATA OUT

DATA has train/ and test/, and MODEL is its teacher. Each contender gets the same random labels of train/, and is scored
by balanced accuracy on test/ and on every folder of --sites. There, augwise's classifiers are also updated, without
labels and with 25 random ones. Classes with under five images are left out of a mean.
"""

import argparse
import csv
import json
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from common import hardware, interleaved, rate, remembered
from PIL import Image
from timm.data import create_transform
from torch.utils.flop_counter import FlopCounterMode

import augwise
from augwise.adaptation.plan import PASSES_PER_STEP, work_in
from augwise.device import Machine

SMALL_STUDENT = "convnext_atto.d2_in1k"
PEER = "vit_small_patch14_dinov2.lvd142m"
PEER_SIZE, PEER_BATCH, PEER_RATE = 112, 32, 3e-5
SITE_LABELS = 25


def drawn(folder, count, draw):
    files = sorted(folder.glob("*/*"))
    return [files[index] for index in np.random.default_rng(draw).permutation(len(files))[:count]]


def write_labels(files, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "\n".join(["path,label", *(f"{file.parent.name}/{file.name},{file.parent.name}" for file in files)])
    )
    return path


def balanced(pairs):
    """Of (truth, answer)."""
    right = defaultdict(list)
    for truth, answer in pairs:
        right[truth].append(truth == answer)
    return float(np.mean([np.mean(each) for each in right.values() if len(each) >= 5]))


def scored(result, without=()):
    with Path(result.out).open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if Path(row["path"]).name not in without]
    return balanced((Path(row["path"]).parent.name, row["label"]) for row in rows)


def with_augwise(model, classifier, arguments, out, draw):
    predict = partial(augwise.predict, model, out=out / "a.csv", fit=classifier, overwrite=True, quiet=True)
    scores = {"test": scored(predict(arguments.data / "test", labels="none"))}
    for site in arguments.sites:
        scores[site.name] = scored(predict(site, labels="none"))
        if arguments.updates:
            scores[f"{site.name} updated"] = scored(predict(site, labels="none", update=True))
            files = drawn(site, SITE_LABELS, draw)
            updated = predict(site, labels=write_labels(files, out / "site.csv"), update=True)
            scores[f"{site.name} with labels"] = scored(updated, {file.name for file in files})
    return scores


def teacher(arguments, labels, out, draw):
    data = arguments.data / "train"
    fitted = augwise.predict(arguments.model, data, out / "fitted.csv", labels=labels, overwrite=True, quiet=True)
    return {"expected": fitted.expected.accuracy} | with_augwise(
        arguments.model, fitted.classifier, arguments, out, draw
    )


def finetuned(arguments, labels, out, draw, **options):
    started = time.process_time()
    options |= {"labels": labels, "minutes": arguments.minutes, "seed": draw, "resume": True}
    run = augwise.finetune(arguments.model, arguments.data / "train", out / "run", **options)
    found = {"shipped": run.shipped, "megabytes": run.megabytes, "cpu_seconds": time.process_time() - started}
    found |= {"expected": run.expected.accuracy, "low": run.expected.low, "high": run.expected.high}
    return found | with_augwise(run.out, run.classifier, arguments, out, draw)


def without_its_teacher(arguments, labels, out, draw):
    """The student that `finetune` has trained already."""
    shutil.copytree(out.parent / "finetune/run", out / "run", dirs_exist_ok=True)
    return finetuned(arguments, labels, out, draw, ship="student")


def ordinary(arguments, labels, out, draw):
    """timm's transforms and DINOv2-S with a new head, on the labels alone, for the work of the same minutes."""
    started = time.process_time()
    torch.manual_seed(draw)
    files = drawn(arguments.data / "train", arguments.labels, draw)
    classes = sorted({file.parent.name for file in files})
    images, codes = [Image.open(file).convert("RGB") for file in files], [classes.index(f.parent.name) for f in files]
    network = timm.create_model(PEER, True, num_classes=len(classes), img_size=PEER_SIZE)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(PEER_BATCH, 3, PEER_SIZE, PEER_SIZE))
    steps = int(work_in(arguments.minutes, Machine.choose("cpu")) / PASSES_PER_STEP / counter.get_total_flops())
    view = create_transform(PEER_SIZE, True, scale=(0.35, 1), vflip=0.5, color_jitter=(0.3, 0.3, 0.3, 0.06))
    body = [each for name, each in network.named_parameters() if not name.startswith("head")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": network.head.parameters()}], weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [PEER_RATE, 1e-3], steps, pct_start=0.1)
    for _ in range(steps):
        rows = torch.randint(len(files), (PEER_BATCH,)).tolist()
        logits = network(torch.stack([view(images[row]) for row in rows]))
        loss = torch.nn.functional.cross_entropy(
            logits, torch.tensor([codes[row] for row in rows]), label_smoothing=0.05
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    found = {"cpu_seconds": time.process_time() - started}
    clean = create_transform(PEER_SIZE, crop_pct=1, crop_mode="squash")
    for name, folder in {"test": arguments.data / "test", **{site.name: site for site in arguments.sites}}.items():
        files = sorted(folder.glob("*/*"))
        with torch.no_grad():
            batches = torch.stack([clean(Image.open(file).convert("RGB")) for file in files]).split(64)
            answers = torch.cat([network.eval()(batch) for batch in batches]).argmax(dim=1)
        found[name] = balanced((file.parent.name, classes[code]) for file, code in zip(files, answers, strict=True))
    return found


def onnx_speeds(arguments, out):
    """Images a second, one at a time on one thread, and the files' sizes."""
    models = {
        "predict": (arguments.model, out / "predict/fitted.classifier.safetensors"),
        "small": (out / "small/run", out / "small/run/classifier.safetensors"),
    }
    image = np.array(Image.open(next(arguments.data.glob("test/*/*"))).convert("RGB"))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    contenders, found = {}, {}
    for name, (model, classifier) in models.items():
        file = augwise.export(model, out / f"{name}.onnx", classifier=classifier, overwrite=True, quiet=True).out
        session = onnxruntime.InferenceSession(file, settings)
        given = session.get_inputs()[0]
        feed = {given.name: image[None] if len(given.shape) == 4 else image}
        contenders[name] = partial(rate, lambda session=session, feed=feed: bool(session.run(None, feed)), 2)
        found[f"{name} megabytes"] = Path(file).stat().st_size / 1e6
    return found | {name: float(np.median(each)) for name, each in interleaved(contenders, 3).items()}


CONTENDERS = {
    "predict": teacher,
    "finetune": finetuned,
    "student": without_its_teacher,
    "small": partial(finetuned, student=SMALL_STUDENT),
    "ordinary": ordinary,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labels", type=int, default=300)
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--sites", type=Path, nargs="*", default=[])
    parser.add_argument("--no-updates", dest="updates", action="store_false")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--onnx", action="store_true", help="also time predict's and the small student's exports")
    arguments = parser.parse_args()

    print(hardware())
    for draw in arguments.draws:
        out = arguments.out / f"{arguments.data.name}-{arguments.labels}-{draw}"
        labels = write_labels(drawn(arguments.data / "train", arguments.labels, draw), out / "labels.csv")
        for name in arguments.only:
            (out / name).mkdir(exist_ok=True)
            found = remembered(out / f"{name}.json", partial(CONTENDERS[name], arguments, labels, out / name, draw))
            print(out.name, name, json.dumps(found), flush=True)
    if arguments.onnx:
        print(json.dumps(onnx_speeds(arguments, out)))


if __name__ == "__main__":
    main()
