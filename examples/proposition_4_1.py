"""A small alignment loss does not make an encoder invariant to the domain (Zhao et al. 2023, Proposition 4.1).

The label is the sign of x1. An augmentation multiplies x2 by a standard normal number, and the encoder is
f(x) = x1 + t x2. Its alignment loss, 2 t^2, is as small as we like. Yet on the domain that multiplies x2 by 1/t,
the best linear classifier on f is wrong a quarter of the time.

    python examples/proposition_4_1.py proposition.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

SAMPLES = 200_000


def alignment_loss(t, random):
    x1, x2, first, second = random.standard_normal((4, SAMPLES))
    return np.mean(((x1 + t * first * x2) - (x1 + t * second * x2)) ** 2)


def best_risk(t, c, random):
    """On the domain (x1, c x2). A linear classifier of one feature is a threshold, so all of them are tried."""
    x1, x2 = random.standard_normal((2, SAMPLES))
    positive = (x1 >= 0)[np.argsort(x1 + t * c * x2)]
    errors = np.cumsum(positive) + (~positive).sum() - np.cumsum(~positive)
    return min(errors.min(), SAMPLES - errors.max()) / SAMPLES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", nargs="?", default="proposition.png")
    out, random = parser.parse_args().out, np.random.default_rng(0)
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="c: how far the domain stretches x2", ylabel="best linear risk")
    axes.set_title("Lines: arctan(tc) / π. Dots: simulation.", loc="left", fontsize=10)
    domains, fine = np.logspace(-1, 3, 13), np.logspace(-1, 3, 200)
    for t in (1, 0.1, 0.01):
        label = f"t = {t:g}, alignment loss {alignment_loss(t, random):.1g}"
        (line,) = axes.plot(fine, np.arctan(t * fine) / np.pi, label=label)
        axes.plot(domains, [best_risk(t, c, random) for c in domains], "o", color=line.get_color(), markersize=4)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3, fontsize=8)
    figure.savefig(out, dpi=120)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
