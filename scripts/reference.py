"""Writes docs/reference.md from the headers' comments. With --check it only compares.

It fails where a public name has no comment, so that none is public by accident, and where a public
signature shows a type of `detail`.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "include/torchloop"
# Each topic of the page, with the headers that declare its names.
TOPICS = {
    "The runtime": "runtime/runtime runtime/options runtime/model runtime/evaluation_scope",
    "Training": "train/trainer train/options train/step train/supervised train/predict train/find_lr train/summary",
    "Data": "core/batch data/loader data/epoch_plan data/sample_weights data/tensors data/source data/subset data/range_stream io/tensor_files",
    "Streams and replay buffers": "data/stream_loader data/replay_buffer callbacks/published_weights",
    "Optimizers and schedules": "runtime/optimizer optim/sgd optim/adam optim/fused optim/rule optim/muon optim/groups optim/schedule",
    "Losses and metrics": "metrics/functions metrics/whole_set metrics/goal metrics/history metrics/means metrics/accumulator metrics/confusion core/number",
    "Checkpoints and resuming": "callbacks/checkpointing callbacks/stop_on_signal callbacks/time_limit core/state checkpoint/tracked",
    "Callbacks that steer training": "callbacks/early_stopping callbacks/reduce_on_plateau callbacks/weight_average callbacks/stop_on_non_finite",
    "Callbacks that report": "callbacks/progress callbacks/csv_log callbacks/tensorboard_log callbacks/gradient_norm callbacks/profile train/phase_timer",
    "Writing a callback": "train/hooks train/run callbacks/watch",
    "Weight files": "io/weights",
    "Models from and for Python": "exported script",
    "Predicting": "predictor runtime/predicted",
    "Devices and precision": "device/devices device/precision device/guard core/handles",
    "Speed": "hooks/cpu_cache hooks/tuned_kernels compiled captured train/compiled_step",
    "Large models": "recompute/recompute",
    "Several processes": "distributed distributed/join_options distributed/group",
    "Failures and the version": "core/failure core/version",
}
# What C++ itself explains.
PLAIN = re.compile(
    r"\boverride\b|= (delete|default);|operator==|^(friend|static_assert|using \w+::)|^class \w+;|~\w+\(|detail::Adopt<"
)
LITERALS = r"""'(?:\\.|[^'\\])'|"(?:\\.|[^"\\])*"|//.*"""


def statements(text: str) -> Iterator[tuple[str, str, str]]:
    """Each declaration of a formatted scope: its comment, its head, and its body."""
    comment: list[str] = []
    lines: list[str] = []
    depth = 0
    for line in text.splitlines():
        stripped = line.strip()
        if not lines and stripped.startswith("///"):
            comment.append(stripped[3:].strip())
        elif not lines and stripped == "private:":
            return
        elif lines or (
            stripped
            and stripped not in ("public:", "protected:")
            and not stripped.startswith(("#", "//"))
        ):
            lines.append(line)
            code = re.sub(LITERALS, "", stripped).strip()
            depth += code.count("{") - code.count("}")
            if depth == 0 and code.endswith((";", "}")):
                head, _, body = re.sub(
                    r"(?<![=,])\s\{(\s|\}$)", "\0", "\n".join(lines), count=1
                ).partition("\0")
                yield " ".join(comment), " ".join(head.split()), body.rpartition("}")[0]
                comment, lines = [], []


def tidy(head: str) -> str:
    """A declaration without what only its implementation needs."""
    head = re.sub(r"\) : \w+[({].*", ")", head)
    head = re.sub(r"(concept \w+|using value_type|const WholeSetMetric \w+) =.*", r"\1", head)
    return re.sub(r"\b(inline|explicit) |\[\[nodiscard\]\] |;$", "", head)


def describe(path: Path, comment: str, head: str, body: str) -> str:
    if not comment:
        sys.exit(f"{path}: public, but has no /// comment: {head}")
    text = f"```\n{tidy(head)}\n```\n\n{comment}\n"
    if re.search(r"\benum class\b", head):
        values = re.findall(r"\w+", re.sub(LITERALS, "", body))
        notes = re.findall(r"/// (.*)\n\s*(\w+)", body)
        text += f"\nValues: {', '.join(values)}."
        return text + "".join(f" `{value}`: {note}" for note, value in notes) + "\n"
    if not re.search(r"(^|> )(class|struct) [^>]*$", re.sub(r" : .*", "", head)):
        return text
    items = []
    for note, member, _ in statements(body):
        if not note and PLAIN.search(member):
            continue
        if not note and "struct" not in head:
            sys.exit(f"{path}: public, but has no /// comment: {member}")
        items.append(f"- `{tidy(member)}`{': ' if note else ''}{note}")
    return text + "".join(["\n"] * bool(items) + [item + "\n" for item in items])


def public_scope(text: str) -> str:
    """The lines of a header that lie in `torchloop` and not in `detail`."""
    open_namespaces: list[str] = []
    lines = []
    for line in text.partition("#if TORCHLOOP_DEFINITIONS")[0].splitlines():
        if re.fullmatch(r"((inline )?namespace \w+ \{ ?)+", line):
            open_namespaces += re.findall(r"namespace (\w+)", line)
        elif closed := re.match(r"(\}+)  // namespace", line):
            del open_namespaces[-len(closed[1]) :]
        elif open_namespaces and "detail" not in open_namespaces:
            lines.append(line)
    return "\n".join(lines)


def entries_of(path: Path) -> list[str]:
    found = [
        # A base that adds nothing public to LibTorch's.
        describe(path, *parts)
        .replace("detail::OwnOptimizer", "torch::optim::Optimizer")
        .replace("detail::LoadedModule", "torch::nn::Module")
        for parts in statements(public_scope(path.read_text()))
        if parts[0] or not PLAIN.search(parts[1])
    ]
    for entry in found:
        if "detail::" in entry:
            sys.exit(f"{path}: a public signature shows a detail type:\n{entry}")
    return found


def reference() -> str:
    listed = {
        topic: [LIBRARY / f"{name}.hpp" for name in names.split()]
        for topic, names in TOPICS.items()
    }
    for path in set(LIBRARY.rglob("*.hpp")).difference(*listed.values()):
        if not path.name.endswith("_definitions.hpp") and entries_of(path):
            sys.exit(f"{path}: it has public names, so give it a topic in scripts/reference.py")
    parts = [
        "# Reference\n\nEvery public name of the namespace `torchloop`. `<torchloop/torchloop.hpp>` has them all, except\n"
        "those for which another header is named. `scripts/reference.py` makes this page from the headers.\n",
        "".join(f"- [{topic}](#{topic.lower().replace(' ', '-')})\n" for topic in TOPICS),
    ]
    for topic, paths in listed.items():
        parts.append(f"## {topic}\n")
        for path in paths:
            if path.parent == LIBRARY:
                parts.append(f"From `<torchloop/{path.name}>`:\n")
            parts += entries_of(path)
    return "\n".join(parts)


if __name__ == "__main__":
    page = ROOT / "docs/reference.md"
    if sys.argv[1:] != ["--check"]:
        page.write_text(reference())
    elif page.read_text() != reference():
        sys.exit("docs/reference.md is out of date: run python3 scripts/reference.py")
