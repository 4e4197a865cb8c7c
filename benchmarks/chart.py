"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt
from measure import STEPS, Bench

BARS = {
    "torchloop": ("torchloop", "#d9480f"),
    "plain": ("LibTorch by hand", "#343a40"),
    "tuned": ("PyTorch, tuned", "#1864ab"),
    "eager": ("PyTorch, eager", "#4dabf7"),
    "compile": ("torch.compile", "#a5d8ff"),
    "accelerate": ("Accelerate", "#868e96"),
    "lightning": ("Lightning", "#ced4da"),
}


def draw(bench: Bench, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for place, (side, (label, colour)) in enumerate(BARS.items()):
        speeds = [bench.ratio(name, "plain", side) for name in STEPS]
        axes.bar(
            [i + (place - 3) * 0.12 for i in range(len(STEPS))],
            [speed.value for speed in speeds],
            width=0.11,
            yerr=[speed.spread for speed in speeds],
            error_kw={"linewidth": 0.7},
            label=label,
            color=colour,
        )
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(STEPS)), STEPS)
    axes.set_ylabel("speed; LibTorch by hand is 1")
    axes.set_title(f"Training steps on the {bench.device.upper()}: higher is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
