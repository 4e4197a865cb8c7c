"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt
from measure import STEPS, Bench

BARS = {
    "compiled": ("torchloop, compiled", "#d9480f"),
    "torchloop": ("torchloop, other levers", "#ffa94d"),
    "plain": ("LibTorch by hand", "#343a40"),
    "jax_scan": ("JAX, in scan", "#2b8a3e"),
    "jax": ("JAX, by call", "#8ce99a"),
    "tuned": ("PyTorch, tuned", "#1864ab"),
    "eager": ("PyTorch, eager", "#4dabf7"),
    "compile": ("torch.compile", "#a5d8ff"),
    "accelerate": ("Accelerate", "#868e96"),
    "lightning": ("Lightning", "#ced4da"),
}


def draw(bench: Bench, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(11, 3.6), layout="constrained")
    for place, (side, (label, colour)) in enumerate(BARS.items()):
        names = [name for name in STEPS if side in bench.sides(name)]
        if not names:
            continue
        speeds = [bench.ratio(name, "plain", side) for name in names]
        axes.bar(
            [STEPS.index(name) + (place - 4.5) * 0.085 for name in names],
            [speed.value for speed in speeds],
            width=0.08,
            yerr=[speed.spread for speed in speeds],
            error_kw={"linewidth": 0.7},
            label=label,
            color=colour,
        )
    axes.set_yscale("log")
    axes.set_yticks(ticks := [0.1, 0.3, 1, 3, 10, 30, 100], map(str, ticks))
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(STEPS)), STEPS)
    axes.set_ylabel("speed; LibTorch by hand is 1")
    axes.set_title(f"Training steps on the {bench.device.upper()}: higher is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
