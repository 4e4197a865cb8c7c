"""Times torchloop against its baselines, alternately, and prints the ratios."""

import argparse
import json
import os
import platform
from pathlib import Path

from measure import (
    JAX,
    PEERS,
    PYTHON_SIDES,
    STEPS,
    Bench,
    export_models,
)
from plans import LEVERS, plan_for
from tables import (
    print_comparisons,
    print_cost_of_compiling,
    print_exported_memory,
    print_large,
    print_overhead_and_limits,
    print_ratios_to,
    print_tokens_a_second,
)

STREAM_SAMPLES = 10_000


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
    kind.add_argument("--fortran", action="store_true", help="calls from Fortran, against C++")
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

    if flags.peers or flags.exported:
        export_models(["policy"] * flags.peers + ["unet", "gpt2"] * (not flags.only))
    if flags.fortran:
        export_models(["tiny"])
    bench = Bench(flags.binary, flags.device, flags.rounds or (6 if flags.peers else 9))
    if flags.device == "cuda" and not bench.server("none").about["cuda"]:
        parser.error("there is no GPU here")
    plan = plan_for(flags)
    if flags.peers and flags.only:
        left_out = set(PEERS + JAX) - set(flags.only)
        plan = {
            name: [side for side in plan[name] if side not in left_out]
            for name in plan
            if name != "gpt2"
        }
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
    if flags.fortran:
        for name in plan:
            added = bench.compare(name, "fortran", "cpp", lambda a, b: 1000 * (a - b))
            print(f"Fortran adds {added} microseconds to {name}.")
    elif flags.exported:
        print_exported_memory(bench)
    elif flags.peers:
        print_ratios_to(bench, {f"{peer} / compiled": (peer, "compiled") for peer in PEERS + JAX})
        print_cost_of_compiling(bench)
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
