"""Writes docs/reference.md from the headers' comments. With --check it only compares.

It fails where a public name has no comment, so that none is public by accident.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [
    "runtime",
    "train",
    "callbacks",
    "data",
    "optim",
    "metrics",
    "io",
    "device",
    "cpu",
    "distributed",
    "core",
    ".",
    "backends",
]
# What C++ itself explains.
PLAIN = re.compile(
    r"\boverride\b|= (delete|default);|operator==|^(friend|static_assert|using \w+::)|~\w+\(|detail::Adopt<"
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
        elif not lines and stripped in ("private:", "protected:"):
            return
        elif lines or (stripped and stripped != "public:" and not stripped.startswith(("#", "//"))):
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
    head = re.sub(r"\) : \w+[({].*", ")", head)
    return re.sub(
        r"\b(inline|explicit) |detail::|\[\[nodiscard\]\] |;$| : public (?!Callback).*", "", head
    )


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


def reference() -> str:
    parts = [
        "# Reference\n\nEvery public name of the namespace `torchloop`. `scripts/reference.py` makes this page from the headers.\n"
    ]
    for folder in FOLDERS:
        for path in sorted((ROOT / "include/torchloop" / folder).glob("*.hpp")):
            scope = public_scope(path.read_text())
            found = [
                describe(path, *parts)
                for parts in statements(scope)
                if parts[0] or not PLAIN.search(parts[1])
            ]
            if found:
                parts += [f"## {path.relative_to(ROOT / 'include/torchloop')}\n", *found]
    return "\n".join(parts)


if __name__ == "__main__":
    page = ROOT / "docs/reference.md"
    if sys.argv[1:] != ["--check"]:
        page.write_text(reference())
    elif page.read_text() != reference():
        sys.exit("docs/reference.md is out of date: run python3 scripts/reference.py")
