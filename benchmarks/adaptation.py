"""adapt beside its alternatives: python benchmarks/adaptation.py DATA OUT [--contenders NAME...] [--student BACKBONE]

DATA has train/ and test/, and nothing sees a label before the probe. Embeddings are centred and scaled to unit length,
and scikit-learn's LogisticRegression(C=30) learns from 50 or 300 labels, drawn ten times from 1,000 training images.
Each contender's scores are kept in OUT, so a stopped benchmark goes on. So are its embeddings,
for labelling.py.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import torch
from common import hardware, remembered
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import augwise
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.evaluation.sampling import sample_of
from augwise.progress import Progress
from augwise.sources import open_catalog

DINOV2, RESNET = "hf:facebook/dinov2-small", "timm:resnet50.a1_in1k"
POOL, LABELS, DRAWS = 1000, (50, 300), 10


def scored_images(data):
    catalog = open_catalog(data)
    pool = set(sample_of(open_catalog(data, "none"), POOL, 0)[0].ids)
    kept = [index for index, name in enumerate(catalog.ids) if name in pool or catalog.splits[index] == "test"]
    return catalog.subset(kept, labelled=True)


def embedded(encoder, catalog):
    return Embedder.of(encoder, images_for(encoder.spec, catalog, Progress()), Machine.choose(), Progress()).features


def probe(features, catalog):
    codes, test = catalog.target().codes, np.array(catalog.splits) == "test"
    return few_label_accuracies(normalize(features - features[~test].mean(axis=0)), codes, test)


def few_label_accuracies(unit, codes, test):
    """By the number of labels, which are drawn from the images outside of `test`."""
    found = {}
    for count in LABELS:
        draws = (np.random.default_rng(seed).permutation(np.flatnonzero(~test))[:count] for seed in range(DRAWS))
        models = (LogisticRegression(C=30, max_iter=1000).fit(unit[rows], codes[rows]) for rows in draws)
        found[str(count)] = float(np.mean([model.score(unit[test], codes[test]) for model in models]))
    return found


def continued_by_lightly(data, minutes):
    """SimCLR on the whole of DINOv2, with lightly's transform, head and loss, at 112 px so that it gets some steps."""
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    torch.manual_seed(0)
    encoder, head, loss = copy.deepcopy(augwise.load(DINOV2)), SimCLRProjectionHead(384, 512, 128), NTXentLoss(0.2)
    images = LightlyDataset(str(data / "train"), SimCLRTransform(input_size=112))
    loader = torch.utils.data.DataLoader(images, batch_size=32, shuffle=True, drop_last=True)
    groups = [{"params": encoder.parameters(), "lr": 1e-5}, {"params": head.parameters(), "lr": 1e-3}]
    optimizer, started = torch.optim.AdamW(groups, weight_decay=0.04), time.perf_counter()
    while True:
        for views, *_ in loader:
            with Machine.choose("cpu").autocast():
                projections = head(encoder.backbone(torch.cat(views)))
            loss(*projections.float().chunk(2)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if time.perf_counter() - started > 60 * minutes:
                return encoder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--contenders", nargs="+", default=["adapt", "dinov2", "resnet50", "lightly"])
    parser.add_argument("--student")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--run", type=Path, help="the folder of a run of adapt to score, or to make")
    arguments = parser.parse_args()
    data, out, catalog = arguments.data, arguments.out / arguments.data.name, scored_images(arguments.data)

    def scored(name, encoder):
        features = embedded(encoder, catalog).numpy()
        labels = np.array(catalog.target().classes)[catalog.target().codes]
        out.mkdir(parents=True, exist_ok=True)
        np.savez(out / f"{name}.npz", embeddings=features, labels=labels, splits=catalog.splits)
        return {name: probe(features, catalog)}

    def adapt():
        options = {"student": arguments.student, "minutes": arguments.minutes, "fast": arguments.fast}
        result = augwise.adapt(data, arguments.run or out / "run", labels="none", resume=True, **options)
        files = {"adapt": "joined", "student": "student"} if result.student else {"adapt": "encoder"}
        scores = {}
        for name, file in files.items():
            scores |= scored(name, augwise.load(Path(result.out, f"{file}.safetensors")))
        return {"scores": scores, "hardware": hardware(), "result": result.to_dict()}

    def other(name, encoder):
        return {"scores": scored(name, encoder)}

    contenders = {
        "adapt": adapt,
        "dinov2": lambda: other("DINOv2", augwise.load(DINOV2)),
        "resnet50": lambda: other("ResNet-50", augwise.load(RESNET)),
        "lightly": lambda: other("DINOv2 continued by lightly", continued_by_lightly(data, arguments.minutes or 10)),
    }
    for contender in arguments.contenders:
        for name, scores in remembered(out / f"{contender}.json", contenders[contender])["scores"].items():
            print(f"{data.name}: {name:<32}", " / ".join(f"{100 * each:.1f}" for each in scores.values()))


if __name__ == "__main__":
    main()
