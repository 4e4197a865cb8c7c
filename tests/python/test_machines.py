"""Set-up and linking on machines other than this one, with stand-ins for their tools."""

import os
import platform
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, cmake_setting, run


def nvidia_smi(cuda, *capabilities):
    listed = " ".join(capabilities)
    table = f"| NVIDIA-SMI 580.65    Driver Version: 580.65    CUDA Version: {cuda} |"
    return f'if [ $# = 0 ]; then echo "{table}"; else printf "%s\\n" {listed}; fi'


def set_up(folder, status=0, env=None, **tools):
    """Returns what set-up said first, and the words that conda or pip was given."""
    (folder / "bin").mkdir()
    log = folder / "log"
    log.touch()
    record = f'printf "%s\\n" "$@" "driver=$CONDA_OVERRIDE_CUDA" >>{log}'
    scripts = {"uname": "echo x86_64", "cmake": "", "c++": ""} | tools
    if "python3" in tools:
        scripts["python3"] = (
            f'if [ "$2" = venv ]; then mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; else {record}; fi'
        )
    else:
        scripts["conda"] = f'{record}; while [ "$1" != --prefix ]; do shift; done; mkdir -p "$2"'
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    for name in "cat cksum cp cut dirname grep head ln mkdir rm sed sort touch".split():
        (folder / "bin" / name).symlink_to(shutil.which(name))
    env = {"PATH": str(folder / "bin"), "HOME": str(folder)} | (env or {})
    script = f"set -euo pipefail; source {ROOT}/scripts/setup.sh; set_up"
    said = run(shutil.which("bash"), "-c", script, env=env, status=status).stderr
    return said.splitlines()[0], log.read_text().splitlines()


@pytest.mark.parametrize(
    ("smi", "line", "package"),
    [
        (
            nvidia_smi("13.0", "9.0"),
            "for CUDA 13 on x86_64: the driver runs CUDA 13.0",
            "cuda-version<14",
        ),
        (nvidia_smi("14.1", "12.0"), "for CUDA 13", "driver=13.9"),
        (nvidia_smi("12.4", "8.6"), "for CUDA 12", "cuda-version<13"),
        (nvidia_smi("13.0", "12.0", "7.0"), "has dropped", "cuda-version<13"),
        (nvidia_smi("13.0", "6.1"), "compute capability 6.1", "cpu_mkl"),
        (nvidia_smi("11.4", "8.0"), "CUDA 11.4, and LibTorch needs 12", "cpu_mkl"),
        ("echo 'Driver/library version mismatch'; exit 18", "version mismatch", "cpu_mkl"),
    ],
)
def test_conda_installs_the_libtorch_that_the_driver_can_run(tmp_path, smi, line, package):
    said, words = set_up(tmp_path, **{"nvidia-smi": smi})
    assert line in said
    assert any(package in word for word in words)
    (pytorch,) = (word for word in words if word.startswith("pytorch"))
    assert ("cuda" in pytorch) == ("cuda-crt-dev_linux-64" in words) == (package != "cpu_mkl")


def test_arm_gets_no_mkl_and_miniconda_no_default_channel(tmp_path):
    said, words = set_up(tmp_path, uname="echo aarch64")
    assert "for the CPU on aarch64" in said
    assert 'build="cpu*"' in " ".join(words)
    assert "cpu_mkl" not in " ".join(words)
    assert "--override-channels --channel conda-forge" in " ".join(words)


@pytest.mark.parametrize(
    ("choice", "status", "line"), [("cpu", 0, "for the CPU"), ("gpu", 1, "must be cpu, cuda12")]
)
def test_the_choice_can_be_overridden(tmp_path, choice, status, line):
    tools = {"nvidia-smi": nvidia_smi("13.0", "9.0")}
    said, words = set_up(tmp_path, status, {"TORCHLOOP_LIBTORCH": choice}, **tools)
    assert line in said
    assert "cuda-cudart-dev" not in words


@pytest.mark.parametrize(
    ("cuda", "headers"), [("13.0", "[crt,cccl]"), ("12.8", "[nvcc,cccl]==12.8.*")]
)
def test_the_wheel_gets_cudas_headers(tmp_path, cuda, headers):
    _, words = set_up(tmp_path, python3="", **{"nvidia-smi": nvidia_smi(cuda, "9.0")})
    assert f"cuda-toolkit{headers}" in words


def test_a_libtorch_for_rocm_is_linked_whole(tmp_path):
    config = tmp_path / "torch/share/cmake/Torch"
    for folder in (
        config,
        tmp_path / "torch/lib",
        tmp_path / "torch/include/torch/csrc/api/include",
    ):
        folder.mkdir(parents=True)
    (config / "TorchConfig.cmake").touch()
    (config / "TorchConfigVersion.cmake").write_text("set(PACKAGE_VERSION 2.14.0)")
    (tmp_path / "main.cpp").write_text("int main() {}")
    for name in ("c10", "torch_cpu", "torch_hip"):
        library = tmp_path / f"torch/lib/lib{name}.so"
        run("c++", "-shared", f"-Wl,-soname,{library.name}", "-xc++", os.devnull, "-o", library)
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.25)\nproject(rocm CXX)\ninclude({ROOT}/cmake/LibTorch.cmake)\n"
        "add_executable(main main.cpp)\ntarget_link_libraries(main torchloop::libtorch)\n"
    )
    cmake = cmake_setting("CMAKE_COMMAND")
    run(
        cmake,
        tmp_path,
        "-B",
        tmp_path / "build",
        f"-DTorch_DIR={config}",
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed",
    )
    run(cmake, "--build", tmp_path / "build")
    assert f"libtorch_hip.so => {tmp_path}" in run("ldd", tmp_path / "build/main").stdout


def test_the_checksum_needs_no_sse42(tmp_path):
    qemu = shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")
    if not qemu or platform.machine() != "x86_64":
        pytest.skip("an older x86 processor needs qemu-user; .ci/run installs it")
    (tmp_path / "crc.cpp").write_text(
        "#include <torchloop/io/crc.hpp>\n"
        'int main() { return torchloop::detail::crc32c("123456789") != 0xe3069283; }'  # the standard check value
    )
    libtorch = Path(cmake_setting("Torch_DIR")).parents[2]
    run(
        "c++",
        "-std=c++20",
        "-static",
        f"-I{ROOT}/include",
        f"-I{libtorch}/include",
        tmp_path / "crc.cpp",
        "-o",
        tmp_path / "crc",
    )
    run(qemu, "-cpu", "core2duo", tmp_path / "crc")
