"""How well the advice ranks policies: python benchmarks/advice.py DATA [STUDY...], before and after advice_truth.py

The scores are kept in results/advice/STUDY-scores.json and STUDY-clusters.json; delete one to make it again.
With --cost it times the command.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
from advice_truth import CHECKED, CHECKS, POLICIES, RESULTS, STANDARD, STUDIES, data_of, hits_of, read_results
from common import hardware, measured_command, remembered
from scipy.stats import spearmanr

import augwise
from augwise.advice.advisor import pixel_geometry
from augwise.advice.preparation import advice_for, proxy_for
from augwise.advice.proxy import Training
from augwise.advice.scoring import SAFEST, Column, discount
from augwise.evaluation.sampling import sample_of
from augwise.progress import Progress
from augwise.runs.setup import new_start
from augwise.sources import open_catalog
from augwise.training.options import Options
from augwise.views.draw import shuffled
from augwise.views.render import render

FEW, DRAWS, TEACHER = 20, 5, "hf:facebook/dinov2-small"


def training_of(settings):
    return Training(settings.get("size", 32), slow="backbone" in settings)


def auto(data, settings, **options):
    """What a run of the default length would train under, with the study's network and size."""
    given = {name: value for name, value in settings.items() if name not in ("steps", "batch_size")}
    advice = new_start(data, Options(**given, **options), Progress(quiet=True)).record.advice
    return {
        "auto": advice.recommended.policy,
        "trials": {trial.policy: round(trial.knn, 4) for trial in advice.verified},
    }


def scores(data, policies, settings):
    """With all the sample's labels, and with draws of a few of them. It reads no test image."""
    training = training_of(settings)
    proxy, images = proxy_for(sample_of(open_catalog(data), 3000, 0)[0], [], Progress(quiet=True), 0, 24, training)
    codes, columns = images.target.codes, [Column(images.target.codes, None)]
    for draw in range(DRAWS):
        order = shuffled(np.arange(len(codes)), f"few/{draw}")
        kept = np.concatenate([order[codes[order] == code][:FEW] for code in np.unique(codes)])
        columns.append(Column(np.where(np.isin(np.arange(len(codes)), kept), codes, -1), None))
    some, found = proxy.pixels.select(np.arange(0, len(codes), 6)), {}
    for text in policies:
        learnt = proxy.learn(policy := augwise.Policy.parse(text))
        whole, *few = (round(discount(policy, learnt, training) * column.kept(learnt).mean(), 5) for column in columns)
        pairs = render(some, proxy.plan(some, policy, 2), proxy.size)
        strength = round(float(pairs.diff(dim=1).square().mean()), 5)
        sigma = pixel_geometry(proxy, columns[0], policy)["sigma"]
        found[text] = {"score": whole, "few": few, "strength": strength, "sigma": sigma}
    return auto(data, settings) | {"policies": found}


def unlabelled_scores(data, policies, settings):
    """By the default teacher's clusters."""
    catalog, given = open_catalog(data, "none"), {text: augwise.Policy.parse(text) for text in policies}
    advice, _ = advice_for(catalog, given, Progress(True), 0, training=training_of(settings), teacher=TEACHER)
    found = {each.policy: round(each.score, 5) for each in advice.ranking}
    return auto(data, settings, labels="none", teacher=TEACHER) | {"policies": found}


def trained(study):
    """For each policy, [seed, test image]."""
    rows = read_results(study)
    return {row["policy"]: np.array([hits_of(r) for r in rows if r["policy"] == row["policy"]], float) for row in rows}


def gap(first, second):
    """In points, with a paired 95% interval over the test images."""
    differences = 100 * (first.mean(axis=0) - second.mean(axis=0))
    return f"{differences.mean():+.1f} ± {1.96 * differences.std(ddof=1) / len(differences) ** 0.5:.1f}"


def judged(study, scored, unlabelled):
    hits, policies = trained(study), STUDIES[study][0]
    found, truth = [scored["policies"][p] for p in policies], np.array([hits[p].mean() for p in policies])
    best, seeds = hits[policies[truth.argmax()]], min(len(hits[policy]) for policy in policies)
    by = {name: np.array([each[name] for each in found]) for name in ("score", "strength", "sigma", "few")}
    by["clusters"] = np.array([unlabelled["policies"][policy] for policy in policies])
    few = 100 * (truth[by["few"].argmax(axis=0)] - truth.max())
    again = [[hits[policy][seed].mean() for policy in policies] for seed in range(seeds)]
    names = {
        "score": "advice",
        "clusters": "advice without labels",
        "strength": "plain strength",
        "sigma": "sigma alone",
    }
    autos = {"`auto`": scored["auto"], "`auto` without labels": unlabelled["auto"]}
    return {
        "seeds": str(seeds),
        "best kNN": f"{100 * truth.max():.1f}",
        **{f"Spearman: {title}": f"{spearmanr(by[name], truth)[0]:.2f}" for name, title in names.items()},
        "Spearman: one training seed with the other": f"{spearmanr(*again)[0]:.2f}" if seeds == 2 else "",
        **{f"first choice: {title}": gap(hits[policies[by[name].argmax()]], best) for name, title in names.items()},
        "first choice: the standard policy": gap(hits[STANDARD], best),
        "first choice: the policy without labels or a teacher": gap(hits[str(SAFEST)], best),
        f"first choice: advice from {FEW} labels a class, mean (worst)": f"{few.mean():+.1f} ({few.min():+.1f})",
        **{
            f"{name} against {title}": gap(hits[policy], other) if policy in hits else ""
            for title, other in (("the best", best), ("the standard policy", hits[STANDARD]))
            for name, policy in autos.items()
        },
    }


def show(columns):
    print(f"\n| | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


def show_checks(scored):
    columns = {"score": {f"`{policy}`": f"{100 * scored['policies'][policy]['score']:.1f}" for policy in CHECKED}}
    for study in ("flowers", *CHECKS):
        hits = trained(study)
        columns[study] = {
            f"`{policy}`": f"{100 * hits[policy].mean():.1f}" if policy in hits else "" for policy in CHECKED
        }
    show(columns)


def show_cost(data):
    print(hardware())
    for name, flags in {
        "a search": [],
        "21 policies": [w for policy in POLICIES for w in ("--policy", policy)],
    }.items():
        result, seconds, peak = measured_command("advise", data, *flags)
        print(f"{name}: {result['searched'] or len(POLICIES)} policies, {seconds:.0f} s, {peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    paths = {name: data_of(name, arguments.data) for name in arguments.studies}
    if arguments.cost:
        return [show_cost(path) for path in paths.values()]
    scored, unlabelled = (
        {
            name: remembered(RESULTS / f"{name}-{kind}.json", partial(compute, path, *STUDIES[name]))
            for name, path in paths.items()
        }
        for kind, compute in (("scores", scores), ("clusters", unlabelled_scores))
    )
    print(json.dumps({name: [scored[name]["auto"], unlabelled[name]["auto"]] for name in paths}, indent=2))
    if complete := [name for name in scored if trained(name).keys() >= set(STUDIES[name][0])]:
        show({name: judged(name, scored[name], unlabelled[name]) for name in complete})
    if "flowers" in scored:
        show_checks(scored["flowers"])


if __name__ == "__main__":
    main()
