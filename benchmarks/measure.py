"""Runs cases in turn, each in a process that is tuned for it, and reduces them to ratios."""

import atexit
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PEERS = ["eager", "tuned", "compile", "lightning", "accelerate"]
JAX = ["jax", "jax_scan"]
# torch.compile with CUDA graphs.
REDUCE_OVERHEAD = "reduce_overhead"
PYTHON_SIDES = [*PEERS, REDUCE_OVERHEAD, *JAX]
PAIRED = ["unconnected", "two_ranks", "sharded"]
PYTORCH_RANKS = ["ddp", "zero"]
RANKS = ["one_process", *PAIRED, *PYTORCH_RANKS]
CASE_OF = {"one_process": "torchloop", "two_ranks": "torchloop"}
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,sm -n".split()
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node".split()
PEERS_SCRIPT = str(Path(__file__).with_name("peers.py"))
TUNING = {
    "cache": "cache",
    "channels_last": "cache",
    "torchloop": "all",
    "no_autograd": "all",
    "exported": "all",
    "compiled_levers": "all",
}
STEPS = ["tiny", "policy", "critic", "pinn", "classifier", "linreg", "text", "mlp", "cnn", "unet"]

BURSTS = {
    "tiny": 12,
    "sac": 8,
    "mlp": 12,
    "unet": 3,
    "gpt2": 2,
    "loader": 2,
    "samples": 2,
    "samples_by_hand": 2,
    "checkpoint": 1,
    "fits": 1,
    "operations": 3,
    "transformer": 2,
    "cached_transformer": 2,
    "holding": 1,
}

Answer = dict[str, Any]


@dataclass
class Estimate:
    """A median, and half the width of an interval that holds the true one 19 times in 20."""

    value: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        ordered = sorted(samples)
        count = len(ordered)
        outside = 0
        while sum(math.comb(count, i) for i in range(outside + 2)) <= 0.025 * 2**count:
            outside += 1
        return cls(statistics.median(ordered), (ordered[-1 - outside] - ordered[outside]) / 2)

    def __str__(self) -> str:
        return f"{self.value:.2f} ± {self.spread:.2f}"


class Server:
    """A process that answers each case's name with a line of JSON."""

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.about = self.read()
        self.process.send_signal(signal.SIGSTOP)
        atexit.register(self.close)

    def close(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        if self.process.poll() is None:
            self.process.communicate()

    def read(self) -> Answer:
        assert self.process.stdout
        answer: Answer | None = json.loads(self.process.stdout.readline() or "null")
        if not answer:
            sys.exit(f"{self.process.args!r} gave no answer")
        return answer

    def ask(self, name: str) -> Answer:
        self.process.send_signal(signal.SIGCONT)
        print(name, file=self.process.stdin, flush=True)
        answer = self.read()
        # Otherwise OpenMP's idle threads would spin through another process's turn.
        self.process.send_signal(signal.SIGSTOP)
        if answer["name"] != name:
            sys.exit(f"{name} was asked for, and the answer is {answer}")
        return answer

    def forget(self) -> None:
        print("forget", file=self.process.stdin, flush=True)


@dataclass
class Bench:
    binary: str
    device: str
    rounds: int
    servers: dict[str, Server] = field(default_factory=dict)
    turns: dict[str, list[list[dict[str, Answer]]]] = field(default_factory=dict)

    def server(self, kind: str) -> Server:
        if kind not in self.servers:
            others = {
                "python": [sys.executable, PEERS_SCRIPT],
                "fortran": [str(Path(self.binary).with_name("from_fortran"))],
            }
            self.servers[kind] = Server(others.get(kind, [self.binary, "--serve"]))

        return self.servers[kind]

    def launch(self, name: str, sides: list[str], ranks: int = 2) -> list[Answer]:
        """Runs the sides in turn, in one group of processes of one thread each."""
        cases = [f"{name}/{CASE_OF.get(side, side)}/{self.device}" for side in sides]
        command = [*MPIRUN, str(ranks), self.binary, "--answer", *cases]
        if sides[0] in PYTORCH_RANKS:
            command = [sys.executable, *TORCHRUN, str(ranks), PEERS_SCRIPT, *cases]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output(command, env=one_thread, timeout=300)
        return [json.loads(line) for line in printed.splitlines()]

    def turns_on_ranks(self, name: str, sides: list[str]) -> list[dict[str, Answer]]:
        """Ours take turns in one pair of processes. Each of the others starts anew, and runs once."""
        paired = [side for side in sides if side in PAIRED]
        orders = [paired[::-1] if i % 2 else paired for i in range(BURSTS.get(name, 6))]
        answers = iter(self.launch(name, [side for order in orders for side in order]))
        others = {
            side: self.launch(name, [side], 1 if side == "one_process" else 2)[0]
            for side in sides
            if side not in PAIRED
        }
        return [others | {side: next(answers) for side in order} for order in orders]

    def alone(self, name: str, side: str) -> Answer:
        """In a process that has run nothing else, as memory and start-up times need."""
        command = [self.binary, "--answer", f"{name}/{side}/{self.device}"]
        answer: Answer = json.loads(subprocess.check_output(command, timeout=300))
        return answer

    def ask(self, name: str, side: str) -> Answer:
        kind = (
            "python"
            if side in PYTHON_SIDES
            else "fortran"
            if side == "fortran"
            else TUNING.get(side, "none")
            if name in [*STEPS, "gpt2", "limit_flops"]
            else "cache"
            if name.startswith("cached_")
            else "none"
        )
        return self.server(kind).ask(f"{name}/{side}/{self.device}")

    def alternate(self, name: str, sides: list[str]) -> None:
        """One round: short bursts of each side in turn, so that all meet the same noise."""
        if "two_ranks" in sides:
            turns = self.turns_on_ranks(name, sides)
        else:
            turns = [
                {side: self.ask(name, side) for side in (sides[::-1] if i % 2 else sides)}
                for i in range(BURSTS.get(name, 6))
            ]
        require_agreement(name, turns[0])
        self.turns.setdefault(name, []).append(turns)
        for server in self.servers.values():
            server.forget()

    def run(self, plan: dict[str, list[str]]) -> None:
        """Each round visits every comparison, so that a slow minute spoils few samples of each."""
        for number in range(self.rounds):
            print(f"round {number + 1} of {self.rounds}", file=sys.stderr)
            for name, sides in plan.items():
                self.alternate(name, sides[::-1] if number % 2 else sides)
            # New processes, since each has its own luck with addresses. Python's has compiled code to keep.
            for kind in self.servers.keys() - {"python"}:
                self.servers.pop(kind).close()

    def sides(self, name: str) -> set[str]:
        return set(self.turns[name][0][0])

    def values(self, name: str, side: str, key: str) -> list[float]:
        return [turn[side][key] for turns in self.turns[name] for turn in turns]

    def ms(self, name: str, side: str) -> float:
        return statistics.median(self.values(name, side, "ms"))

    def compare(
        self, name: str, first: str, second: str, how: Callable[[float, float], float]
    ) -> Estimate:
        """Each round's median is one sample."""
        rounds = [
            [how(turn[first]["ms"], turn[second]["ms"]) for turn in turns]
            for turns in self.turns[name]
        ]
        return Estimate.of([statistics.median(values) for values in rounds])

    def ratio(self, name: str, above: str, below: str) -> Estimate:
        return self.compare(name, above, below, lambda a, b: a / b)


def export_models(names: list[str]) -> None:
    """Writes the archives that the benchmarks' processes then find."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    subprocess.run([sys.executable, PEERS_SCRIPT, "--export", folder.name, *names], check=True)
    os.environ["TORCHLOOP_ARCHIVES"] = folder.name


def require_agreement(name: str, found: dict[str, Answer]) -> None:
    """Sides that did other work than each other prove nothing."""
    # An unconnected process has the loss of its half of the batch.
    results = {
        side: answer.get("result") for side, answer in found.items() if side != "unconnected"
    }
    values = [math.nan if value is None else value for value in results.values()]
    if not all(math.isclose(value, values[0], rel_tol=0.02, abs_tol=1e-3) for value in values):
        sys.exit(f"the sides of {name} disagree: {results}")
