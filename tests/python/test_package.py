"""The starter project, built outside the checkout in each way that users get torchloop."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, cmake_setting, drive, run

CMAKE = cmake_setting("CMAKE_COMMAND")


def train_starter(folder, *options, target="train"):
    shutil.copytree(ROOT / "examples/starter", folder / "starter")
    with (folder / "starter/CMakeLists.txt").open("a") as project:
        project.write("add_executable(header_only main.cpp)\n")
        project.write("target_link_libraries(header_only PRIVATE torchloop::torchloop)\n")
    libraries = [
        f"-D{name}={cmake_setting(name)}"
        for name in ("Torch_DIR", "nlohmann_json_DIR", "CMAKE_CXX_COMPILER")
    ]
    run(
        CMAKE,
        "-S",
        folder / "starter",
        "-B",
        folder / "build",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        *libraries,
        *options,
    )
    assert str(ROOT / "include") not in (folder / "build/compile_commands.json").read_text()
    run(CMAKE, "--build", folder / "build", "--target", target, timeout=900)
    printed = run(folder / "build" / target, env=os.environ | {"OMP_NUM_THREADS": "1"}).stdout
    assert float(printed.split()[-1]) > 0.95


def test_an_installed_package_that_was_moved_is_what_cpack_packs(tmp_path):
    run(CMAKE, "--install", BUILD, "--prefix", tmp_path / "installed")
    run(cmake_setting("CMAKE_CPACK_COMMAND"), "-B", tmp_path, cwd=BUILD)
    (archive,) = tmp_path.glob("torchloop-*.tar.gz")
    (tmp_path / "unpacked").mkdir()
    run(CMAKE, "-E", "tar", "xf", archive, cwd=tmp_path / "unpacked")
    moved = (tmp_path / "installed").rename(tmp_path / "moved")
    run("diff", "-r", moved, next((tmp_path / "unpacked").iterdir()))
    train_starter(tmp_path, f"-DCMAKE_PREFIX_PATH={moved}", target="header_only")
    # The next test compiles the precompiled library. Here its sources must find all their headers.
    entries = json.loads((tmp_path / "build/compile_commands.json").read_text())
    installed = [entry for entry in entries if Path(entry["file"]).is_relative_to(moved)]
    assert len(installed) == len(list((ROOT / "cmake").glob("*.cpp")))
    for entry in installed:
        run(*shlex.split(entry["command"]), "-M", cwd=entry["directory"])

    version = re.search(r"-(.*)\.tar", archive.name)[1]
    assert f"version: {version}\n" in (ROOT / "cmake/recipe/recipe.yaml").read_text()


def test_fetch_content_with_the_libtorch_in_pytorchs_wheel(tmp_path):
    torch = pytest.importorskip("torch")
    source = tmp_path / "repository"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "torchloop"]):
        run(*git, *words)
    # With the system's compiler, as someone who has only the wheel would.
    wheel = [
        f"-DTorch_DIR={torch.__path__[0]}/share/cmake/Torch",
        "-DCMAKE_CXX_COMPILER=c++",
    ]
    train_starter(tmp_path, f"-DTORCHLOOP_GIT=file://{source}", *wheel)
    assert not (tmp_path / "build/_deps/torchloop-build/examples").exists()

    # The wheels alone have all that the CUDA backends need.
    wheels = Path(torch.__path__[0]).parent / "nvidia"
    cache = (tmp_path / "build/CMakeCache.txt").read_text()
    for name in ("CUDA", "NCCL"):
        assert f"TORCHLOOP_{name}_INCLUDE_DIR:PATH={wheels}/" in cache
    loaded = run("ldd", tmp_path / "build/train").stdout
    assert "libtorch_cuda.so" in loaded
    assert re.search(f"libnvrtc-builtins.* => {re.escape(str(wheels))}/", loaded)


def test_plugins_that_are_linked_as_the_manual_says_can_be_unloaded(tmp_path):
    copies = {
        name: shutil.copy(BUILD / "bin/libplugin.so", tmp_path / f"{name}.so")
        for name in ("first", "second")
    }
    assert int(drive("unload_plugins", **copies).stdout) == 1 << 20
