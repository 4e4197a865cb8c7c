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
RANKS = ["one_process", "unconnected", "two_ranks", "sharded", "ddp", "zero"]
PEERS_SCRIPT = str(Path(__file__).with_name("peers.py"))
TUNING = {
    "cache": "cache",
    "channels_last": "cache",
    "torchloop": "all",
    "captured": "all",
    "no_autograd": "all",
    "exported": "all",
    "compiled_levers": "all",
}
STEPS = ["tiny", "policy", "critic", "pinn", "linreg", "mlp", "cnn", "unet"]

BURSTS = {
    "tiny": 12,
    "mlp": 12,
    "unet": 3,
    "gpt2": 2,
    "loader": 2,
    "samples": 2,
    "samples_by_hand": 2,
    "checkpoint": 1,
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
            python = kind == "python"
            self.servers[kind] = Server(
                [sys.executable, PEERS_SCRIPT] if python else [self.binary, "--serve"]
            )

        return self.servers[kind]

    def launch(self, name: str, side: str, ranks: str = "2") -> Answer:
        """Runs a workload on processes of one thread each."""
        if side == "one_process":
            ranks = "1"
        case = "torchloop" if side in ("one_process", "two_ranks") else side
        command = [
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,sm",
            "-n",
            ranks,
            self.binary,
            "--answer",
            f"{name}/{case}/{self.device}",
        ]
        if side in ("ddp", "zero"):
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr",
                "127.0.0.1",
                "--nproc-per-node",
                ranks,
                PEERS_SCRIPT,
                f"{name}/{side}/{self.device}",
            ]
        done = subprocess.run(
            command,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            check=True,
            timeout=300,
        )
        answer: Answer = json.loads(done.stdout)
        return answer

    def alone(self, name: str, side: str) -> Answer:
        """In a process that has run nothing else, as memory and start-up times need."""
        command = [self.binary, "--answer", f"{name}/{side}/{self.device}"]
        answer: Answer = json.loads(subprocess.check_output(command, timeout=300))
        return answer

    def ask(self, name: str, side: str) -> Answer:
        if side in RANKS:
            return self.launch(name, side)
        kind = (
            "python"
            if side in PEERS + JAX
            else TUNING.get(side, "none")
            if name in [*STEPS, "gpt2", "limit_flops"]
            else "cache"
            if name.startswith("cached_")
            else "none"
        )
        return self.server(kind).ask(f"{name}/{side}/{self.device}")

    def alternate(self, name: str, sides: list[str]) -> None:
        """One round: short bursts of each side in turn, so that all meet the same noise."""
        bursts = 1 if "two_ranks" in sides else BURSTS.get(name, 6)
        turns = [
            {side: self.ask(name, side) for side in (sides[::-1] if i % 2 else sides)}
            for i in range(bursts)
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


def export_models() -> None:
    """Writes the archives that the benchmarks' processes then find."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    subprocess.run([sys.executable, PEERS_SCRIPT, "--export", folder.name], check=True)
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
