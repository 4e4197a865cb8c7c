"""Runs clang-tidy, and g++ for its warnings, over all C++ in a few large translation units.

One unit for each file would parse LibTorch and the library forty times over.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UNITS = {
    "tests": ["tests/unit/*.cpp", "tests/support/*.cpp", "tests/compat/*.cpp"],
    "programs": ["examples/**/*.cpp", "benchmarks/*.cpp", "tests/driver/*.cpp", "tests/fuzz/*.cpp"],
    "bindings": ["bindings/**/*.cpp", "tests/bindings/*.cpp"],
}


def flags_in(build: Path) -> list[str]:
    entries = json.loads((build / "compile_commands.json").read_text())
    words = shlex.split(
        next(entry["command"] for entry in entries if "/unit_tests.dir/" in entry["command"])
    )
    before = ["", *words]
    return [
        word
        for i, word in enumerate(words)
        if before[i] == "-isystem" or word.startswith(("-isystem", "-I", "-D", "-std", "-W"))
        # Header-only, so that the library's definitions are checked too.
        if word != "-DTORCHLOOP_PRECOMPILED"
    ]


def write_unit(path: Path, patterns: list[str]) -> Path:
    lines = ["#include <torch/torch.h>"]
    for number, source in enumerate(
        sorted(file for pattern in patterns for file in ROOT.glob(pattern))
    ):
        # Only here do several programs share a unit, so their entry points need other names.
        entry = "LLVMFuzzerTestOneInput" if source.parent.name == "fuzz" else "main"
        lines += [
            f"#define {entry} entry_{number}",
            f'#include "{source}"  // NOLINT',
            f"#undef {entry}",
        ]
    path.write_text("\n".join(lines) + "\n")
    return path


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    descriptors = subprocess.check_output(
        [os.environ.get("FC", "gfortran"), "-print-file-name=include/ISO_Fortran_binding.h"],
        text=True,
    ).strip()
    flags = [
        *flags_in(build),
        f"-I{ROOT / 'bindings'}",
        f'-DTORCHLOOP_FORTRAN_BINDING="{descriptors}"',
        "-Werror",
    ]
    units = [
        str(write_unit(build / f"lint_{name}.cpp", patterns)) for name, patterns in UNITS.items()
    ]
    commands = [
        ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit, "--", *flags]
        for unit in units
    ]
    commands += [["g++", "-fsyntax-only", *flags, unit] for unit in units]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(any(list(pool.map(subprocess.call, commands))))


if __name__ == "__main__":
    sys.exit(main())
