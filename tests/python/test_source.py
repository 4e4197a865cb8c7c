"""What must hold of the source itself: its layers, its headers, its messages and its snippets."""

import json
import re
import shlex

import pytest
from conftest import BUILD, ROOT, mpirun, run

LIBRARY = ROOT / "include/torchloop"
LAYERS = [
    ["core"],
    ["device"],
    ["hooks"],
    ["recompute"],
    ["data", "graph", "metrics", "io"],
    ["compile", "distributed", "models"],
    ["executors", "optim"],
    ["checkpoint"],
    ["runtime"],
    ["train"],
    ["callbacks"],
]
ROW = {folder: row for row, folders in enumerate(LAYERS) for folder in folders}
PRELUDE = "#include <torchloop/torchloop.hpp>\nnamespace tl = torchloop;\nusing namespace torch;\n"


def includes(path):
    return re.findall(r'#include [<"](.*)[>"]', path.read_text())


def compile_text(folder, text, precompiled=True, status=0):
    """Compiles as the examples are, with warnings as errors."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(
        entry["command"] for entry in entries if "/libtorch_header.cpp.o" in entry["command"]
    )
    command = command.partition(" -o ")[0]
    if precompiled:
        command += " -DTORCHLOOP_PRECOMPILED -Wfatal-errors"
    else:
        command = command.partition(" -Winvalid-pch")[0]
    (folder / "snippet.cpp").write_text(text)
    return run(
        *shlex.split(command), "-Werror", "-fsyntax-only", folder / "snippet.cpp", status=status
    ).stderr


def test_each_folder_includes_only_from_the_rows_above_it():
    folders = {path: path.relative_to(LIBRARY).parts[0] for path in LIBRARY.glob("*/**/*.hpp")}
    assert set(folders.values()) == ROW.keys()
    for path, folder in folders.items():
        for name in includes(path):
            assert name != "torch/torch.h", path
            if name.startswith("torchloop/"):
                other = name.split("/")[1]
                assert other == folder or ROW[other] < ROW[folder], f"{path}: {name}"


def test_the_main_header_leaves_out_what_is_opt_in():
    found, open_names = set(), ["torchloop/torchloop.hpp"]
    while open_names:
        name = open_names.pop()
        if name.startswith("torchloop/") and name not in found:
            found.add(name)
            open_names += includes(LIBRARY.parent / name)
    assert not [name for name in found if re.search("executors|models/|/mpi|/nccl", name)]


def test_only_hooks_register_with_libtorch():
    registers = r"torch::Library|registerImpl|SetCPUAllocator|set_default_engine|register_hook"
    for path in LIBRARY.rglob("*.hpp"):
        assert path.parent.name == "hooks" or not re.search(registers, path.read_text()), path


def test_the_examples_include_only_public_headers():
    for path in (ROOT / "examples").rglob("*.?pp"):
        assert not [name for name in includes(path) if re.match("torchloop/.*/", name)], path


def test_callbacks_use_only_what_users_have():
    for path in LIBRARY.glob("callbacks/*.hpp"):
        assert not re.search(r"\b(Access|TrainerState|RuntimeState)\b", path.read_text()), path
    assert "detail" not in (LIBRARY / "callbacks/weight_average.hpp").read_text()


def headers_that_the_build_starts_with():
    units = [
        includes(ROOT / "tests/support/everything.cpp")[0],
        includes(LIBRARY / "captured.hpp")[0],
    ]
    library = [
        includes(path)[0] for path in (ROOT / "cmake/precompiled.cpp", LIBRARY / "torchloop.hpp")
    ]
    return {name.removeprefix("torchloop/") for name in units + library}


@pytest.mark.parametrize(
    "header",
    sorted({path.name for path in LIBRARY.glob("*.hpp")} - headers_that_the_build_starts_with()),
)
def test_a_public_header_compiles_alone(tmp_path, header):
    compile_text(tmp_path, f"#include <torchloop/{header}>\n", precompiled=False)


def test_two_units_with_every_header_and_other_backends_each_keep_their_own():
    public = {f"torchloop/{path.name}" for path in LIBRARY.glob("*.hpp")}
    assert set(includes(ROOT / "tests/support/everything.cpp")) >= public
    printed = run(*mpirun(2), BUILD / "bin/two_units").stdout
    assert printed.count("without: join: several processes on cpu need MPI") == 2
    assert printed.count("with: group of 2") == 2


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("struct B { Tensor x; }; tl::Trainer<B> t(rt, [](tl::Step&, B) {});", "auto tensors()"),
        ("tl::Trainer t(rt, [](tl::Batch) {});", "step(tl::Step&, Batch)"),
        ("struct S { int size() { return 1; } }; tl::Loader l(S{}, {});", "get(index, generator)"),
        ('struct M { int x; }; rt.model("m", M{});', "must be a torch::nn::Module"),
        (
            "struct C : tl::Callback { void on_epoch_ended(tl::Run&) {} }; tl::Trainer(rt, [](tl::Step&, tl::Batch) {}).add(C{});",
            "check the spelling",
        ),
    ],
)
def test_the_first_error_says_what_is_wrong(tmp_path, mistake, advice):
    errors = compile_text(
        tmp_path, f"{PRELUDE}void f(tl::Runtime rt) {{ {mistake} }}\n", status="failure"
    )
    assert advice in next(line for line in errors.splitlines() if "error:" in line)


def test_the_manual_lists_every_warning():
    manual = (ROOT / "docs/limits.md").read_text().partition("## Warnings")[2].partition("\n## ")[0]
    quoted = re.findall(r"^\| `(.*?)` \|", manual, re.MULTILINE)
    calls = [
        "".join(re.findall(r'"((?:\\.|[^"\\])*)"', call))
        for path in LIBRARY.rglob("*.hpp")
        for call in re.findall(
            r"(?:TORCH_WARN|warnings_?\.give|  warn_once)\((.*?)\);\n", path.read_text(), re.DOTALL
        )
    ]
    texts = [text for text in calls if text]
    assert [text for text in texts if not any(words in text for words in quoted)] == []
    assert len(quoted) == len(texts)


def test_every_snippet_in_the_docs_compiles(tmp_path):
    text = (ROOT / "tests/support/snippets.hpp").read_text().replace("#pragma once", "")
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    snippets = [
        (page, code)
        for page in pages
        for code in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    assert len(snippets) > 15
    for number, (page, code) in enumerate(snippets):
        text += "".join(re.findall(r"^#include.*\n", code, re.MULTILINE))
        body = re.sub(r"^#include.*", "", code, flags=re.MULTILINE)
        text += f'#line 1 "{page.name}"\nvoid snippet_{number}() {{\n{body}}}\n'
    compile_text(tmp_path, text)
