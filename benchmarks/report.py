"""Times torchloop against its baselines, alternately, and prints the ratios."""

import argparse
import json
import os
import platform
from itertools import product
from pathlib import Path

from measure import (
    JAX,
    PEERS,
    PYTHON_SIDES,
    RANKS,
    REDUCE_OVERHEAD,
    STEPS,
    Bench,
    Estimate,
    export_models,
    require_agreement,
)

PARTS = "sgd adam adamw loader accumulator device_guard transfer save_weights load_weights checkpoint".split()
DATA = ["mapped", "stream"]
TRANSFORMERS = ["transformer", "cached_transformer"]
STREAM_SAMPLES = 10_000
# Inside scan, XLA runs convolutions many times as slowly as it does by call.
CONVOLUTIONAL = ["cnn", "unet"]
GPT2 = ["eager", "tuned", "untuned", "torchloop"]
GPT2_TOKENS = 4 * 64
GROWTH = [
    "samples",
    "samples_by_hand",
    "tensors",
    "tensors_by_hand",
    "updates",
    "fits",
    "operations",
]
LEVERS = ["untuned", "fused", "cache", "channels_last", "torchloop"]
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


def runs_on(peer: str, name: str) -> bool:
    """torch.compile's graphs have no second derivatives."""
    return name not in {"jax_scan": CONVOLUTIONAL, REDUCE_OVERHEAD: ["pinn"]}.get(peer, [])


def plan_for(flags: argparse.Namespace) -> dict[str, list[str]]:
    if flags.ranks:
        return dict.fromkeys(("mlp", "cnn", "unet"), RANKS)
    if flags.large:
        return {name: ["kept", "recomputed"] for name in TRANSFORMERS} | {
            "holding": ["plain", "background"]
        }
    if flags.data:
        return {name: ["plain", "torchloop"] for name in DATA}
    if flags.levers:
        return {name: ["plain", *LEVERS] + ["no_autograd"] * (name == "tiny") for name in STEPS}
    if flags.steps is not None:
        return {
            name: ["plain", "torchloop", "compiled", "compiled_levers"]
            + [peer for peer in flags.only or [] if runs_on(peer, name)]
            for name in flags.steps or STEPS
        } | ({} if flags.steps else {"operations": ["once", "tenfold"]})
    if flags.exported:
        return {"unet": ["torchloop", "exported"], "gpt2": GPT2}
    if flags.peers:
        return {
            name: [
                "plain",
                "torchloop",
                "compiled",
                "compiled_levers",
                *(peer for peer in PEERS + JAX if runs_on(peer, name)),
            ]
            for name in STEPS
        } | {"gpt2": GPT2}
    plan = {
        name: ["plain", "torchloop"] + ["compiled"] * (name in STEPS)
        for name in STEPS + PARTS + DATA
    }
    for name in STEPS:
        plan[name] = ["untuned"] * (name in ("tiny", "mlp")) + plan[name]
    return (
        plan
        | {name: ["once", "tenfold"] for name in GROWTH}
        | {"limit_flops": ["plain", "torchloop"], "limit_memory": ["plain"]}
    )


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
            *product((REDUCE_OVERHEAD, *JAX), ["compiled"]),
            ("exported", "torchloop"),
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
    if "policy" in bench.turns:
        found = bench.alone("latency", "compiled")
        print(
            f"trainer.step on policy takes {found['median_us']:.0f} microseconds in the median, and {found['rare_us']:.0f} at the 99.9th percentile."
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


def machine(bench: Bench) -> str:
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith("model name")
    ]
    about = bench.server("none").about | (
        bench.servers["python"].about if "python" in bench.servers else {}
    )
    facts = ", ".join(f"{key} {value}" for key, value in about.items())
    return f"{bench.device} on {names[0] if names else platform.machine()}, {os.cpu_count()} cores; {facts}"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("binary", help=argparse.SUPPRESS)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--peers", action="store_true", help="the steps, also against Python's frameworks"
    )
    kind.add_argument(
        "--steps",
        nargs="*",
        choices=STEPS,
        metavar="NAME",
        help="the steps alone, or some; with what compiling costs",
    )
    kind.add_argument("--data", action="store_true", help="mapped files and streams alone")
    kind.add_argument(
        "--exported", action="store_true", help="models from Python, against a port and PyTorch"
    )
    kind.add_argument("--levers", action="store_true", help="the steps, adding one lever at a time")
    kind.add_argument(
        "--ranks",
        action="store_true",
        help="two processes against one, two unconnected ones, and PyTorch's",
    )
    kind.add_argument(
        "--large", action="store_true", help="recompute, sharded optimizers and background saves"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PYTHON_SIDES,
        metavar="PEER",
        help="with --peers, leave the others out; with --steps, add these",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 1000),
        metavar="N",
        help="fewer is faster and less sure",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the times here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="with --peers, draw the result")
    flags = parser.parse_args()
    if flags.chart and not flags.peers:
        parser.error("--chart needs --peers")

    if (flags.peers and not flags.only) or flags.exported:
        export_models()
    bench = Bench(flags.binary, flags.device, flags.rounds or (6 if flags.peers else 9))
    if flags.device == "cuda" and not bench.server("none").about["cuda"]:
        parser.error("there is no GPU here")
    plan = plan_for(flags)
    if flags.peers and flags.only:
        left_out = set(PEERS + JAX) - set(flags.only)
        plan = {name: [side for side in plan[name] if side not in left_out] for name in STEPS}
    bench.run(plan)
    print(
        f"{machine(bench)}.\nMedians of {bench.rounds} alternating rounds, with half their 95% interval.\n"
    )
    print_comparisons(bench)
    if "stream" in bench.turns:
        added = bench.compare(
            "stream", "torchloop", "plain", lambda a, b: 1000 * (a - b) / STREAM_SAMPLES
        )
        print(f"StreamLoader adds {added} microseconds a sample.")
    if "gpt2" in bench.turns:
        print_tokens_a_second(bench)
    if flags.exported:
        print_exported_memory(bench)
    elif flags.peers:
        print_ratios_to(bench, {f"{peer} / compiled": (peer, "compiled") for peer in PEERS + JAX})
    elif flags.steps is not None:
        print_cost_of_compiling(bench)
    elif flags.large:
        print_large(bench)
    elif flags.levers:
        print_ratios_to(bench, {f"plain / {lever}": ("plain", lever) for lever in LEVERS})
    elif not flags.ranks and not flags.data:
        print_overhead_and_limits(bench)

    times = {
        name: {f"{side}_ms": bench.ms(name, side) for side in sorted(bench.sides(name))}
        for name in bench.turns
    }
    if flags.json:
        workloads = {name: times[name] for name in times if name in STEPS}
        parts = {name: times[name] for name in times if name not in STEPS}
        flags.json.write_text(
            json.dumps(
                {"machine": machine(bench), "workloads": workloads, "parts": parts}, indent=2
            )
        )
    if flags.chart:
        from chart import draw

        draw(bench, flags.chart)


if __name__ == "__main__":
    main()
