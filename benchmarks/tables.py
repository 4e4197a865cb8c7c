"""Prints measured times as tables of ratios."""

from itertools import product
from statistics import median

from measure import (
    JAX,
    REDUCE_OVERHEAD,
    STEPS,
    Bench,
    Estimate,
    require_agreement,
)
from plans import GPT2, TRANSFORMERS

GPT2_TOKENS = 4 * 64
# A step's arithmetic as PyTorch's FlopCounterMode counts it, and for linreg the least that it must
# read: its inputs twice and its targets once.
GFLOP = {"mlp": 1.91, "cnn": 2.85, "unet": 9.78}
LINREG_MB = 20

Row = list[str]


def table(heading: Row, rows: list[Row]) -> None:
    widths = [max(len(row[i]) for row in [heading, *rows]) for i in range(len(heading))]
    for row in [heading, ["-" * width for width in widths], *rows]:
        print(
            "| "
            + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            + " |"
        )
    print()


def comparison_row(bench: Bench, name: str, baseline: str, ours: str) -> Row:
    extra = max(0, *bench.values(name, ours, "extra_mb"))
    times = [f"{bench.ms(name, side):.4g}" for side in (baseline, ours)]
    return [
        f"{name}: {baseline} / {ours}",
        *times,
        str(bench.ratio(name, baseline, ours)),
        f"{extra:.0f}",
    ]


def print_comparisons(bench: Bench) -> None:
    rows = []
    for name in bench.turns:
        for pair in [
            ("plain", "torchloop"),
            ("plain", "compiled"),
            ("torchloop", "compiled"),
            ("torchloop", "compiled_levers"),
            ("torchloop", "no_autograd"),
            *product((REDUCE_OVERHEAD, *JAX, "onnxruntime"), ["compiled"]),
            ("exported", "torchloop"),
            ("fortran", "cpp"),
            ("tenfold", "once"),
            ("recomputed", "kept"),
            *product(("one_process", "unconnected", "ddp", "zero"), ("two_ranks", "sharded")),
        ]:
            if set(pair) <= bench.sides(name):
                rows.append(comparison_row(bench, name, *pair))
    table(["comparison", "first, ms", "second, ms", "ratio", "second's extra MB"], rows)


def print_ratios_to(bench: Bench, ratios: dict[str, tuple[str, str]]) -> None:
    table(
        ["workload", *ratios],
        [
            [
                name,
                *(
                    str(bench.ratio(name, *pair)) if set(pair) <= bench.sides(name) else ""
                    for pair in ratios.values()
                ),
            ]
            for name in STEPS
        ],
    )


def print_tokens_a_second(bench: Bench) -> None:
    table(
        ["distilgpt2", "tokens/s", "times eager's"],
        [
            [
                side,
                f"{1000 * GPT2_TOKENS / bench.ms('gpt2', side):.0f}",
                str(bench.ratio("gpt2", "eager", side)),
            ]
            for side in GPT2
        ],
    )


def print_cost_of_compiling(bench: Bench) -> None:
    rows = []
    for name in filter(STEPS.__contains__, bench.turns):
        compiled, ordinary = (bench.alone(name, side) for side in ("compiled", "fused"))
        seconds = compiled["set_up_s"] - ordinary["set_up_s"]
        peaks = [f"{compiled[key]:.0f} / {ordinary[key]:.0f}" for key in ("process_mb", "whole_mb")]
        rows.append([name, f"{seconds:.2f}", *peaks])
    table(
        ["workload", "first 8 steps, s", "peak MB, compiled / not", "above the idle process"], rows
    )
    if "tiny" in bench.turns:
        least = 1000 * bench.alone("overhead", "compiled")["ms"]
        print(f"A compiled step on one weight takes {least:.1f} microseconds, with its update.")
    for name, case, call in [
        ("policy", "latency", "trainer.step"),
        ("predict", "predict_latency", "A predictor"),
    ]:
        if name in bench.turns:
            # The rare calls of one short burst are mostly the machine's interruptions.
            runs = [bench.alone(case, "compiled") for _ in range(9)]
            usual, rare = (median(run[key] for run in runs) for key in ("median_us", "rare_us"))
            print(
                f"{call} on policy takes {usual:.3g} microseconds in the median, and {rare:.3g} at the 99.9th percentile."
            )


def print_exported_memory(bench: Bench) -> None:
    peaks = [
        [bench.alone("unet", side)["whole_mb"] for side in ("exported", "torchloop")]
        for _ in range(bench.rounds)
    ]
    ratio = Estimate.of([exported / port for exported, port in peaks])
    print(f"The exported U-Net's peak memory is {ratio} times the port's {peaks[0][1]:.0f} MB.")


def print_large(bench: Bench) -> None:
    for name in TRANSFORMERS:
        kept, recomputed = (
            bench.alone(name, side)["process_mb"] for side in ("kept", "recomputed")
        )
        print(
            f"{name} peaks at {kept:.0f} MB, and with recompute at {recomputed:.0f}: {kept / recomputed:.2f} times less."
        )
    for key, which in (("first_held_ms", "A run's first"), ("held_ms", "A later")):
        plain, background = (bench.values("holding", side, key) for side in ("plain", "background"))
        share = Estimate.of([ours / whole for ours, whole in zip(background, plain, strict=True)])
        print(
            f"{which} background save of 400 MB holds it up for {share} of a plain one's {Estimate.of(plain).value:.0f} ms."
        )
    found = {side: bench.launch("sharding", [side], ranks=4)[0] for side in ("whole", "sharded")}
    require_agreement("sharding", found)
    phases = ("train_mb", "save_mb", "load_mb")
    table(
        ["peak MB of any of 4 ranks", "training", "saving", "loading"],
        [[side, *(f"{answer[phase]:.0f}" for phase in phases)] for side, answer in found.items()],
    )


def print_overhead_and_limits(bench: Bench) -> None:
    tiny = bench.compare("tiny", "untuned", "plain", lambda a, b: 1000 * (a - b))
    mlp = bench.compare("mlp", "untuned", "plain", lambda a, b: 100 * (a / b - 1))
    print(f"An untuned Trainer adds {tiny} microseconds a step to tiny, and {mlp} percent to mlp.")
    gflops = 2000 / min(bench.ms("limit_flops", side) for side in ("plain", "torchloop"))
    gigabytes = 200 / bench.ms("limit_memory", "plain")
    shares = {
        name: 1000 * work / bench.ms(name, "torchloop") / gflops for name, work in GFLOP.items()
    }
    shares["linreg"] = LINREG_MB / bench.ms("linreg", "torchloop") / gigabytes
    reached = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    print(
        f"A large product runs at {gflops:.0f} GFLOP/s, and a copy at {gigabytes:.0f} GB/s. Reached: {reached}."
    )
