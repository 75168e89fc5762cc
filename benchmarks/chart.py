"""Draws the times that `benchmarks.speed --json` wrote, as speed relative to the fastest peer."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.contenders import OURS, PEERS

COLORS = dict(
    zip((*OURS, *PEERS), ("#0b5cad", "#6aa9e0", "#bbbbbb", "#8c8c8c", "#e08a3c", "#4f9d69"), strict=True)
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    measured = json.loads(options.times.read_text())
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    for slot, (library, color) in enumerate(COLORS.items()):
        bars = {
            position + (slot - 2.5) * 0.14: min(seconds[peer] for peer in PEERS if peer in seconds)
            / seconds[library]
            for position, seconds in enumerate(measured.values())
            if library in seconds
        }
        axes.bar(list(bars), list(bars.values()), 0.13, color=color, label=library)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(measured)), measured, rotation=20)
    axes.set_ylabel("speed relative to the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(ncols=len(COLORS), frameon=False, loc="outside upper center")
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
