"""The C and Fortran interfaces, against C++ and PyTorch."""

import copy
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
import torchloop
from conftest import BUILD, ROOT, cmake_setting, distance, drive, mpirun, run
from safetensors.torch import load_file, save_file
from torch import nn

CMAKE = cmake_setting("CMAKE_COMMAND")
HOST = BUILD / "bin/host_fortran"
SETTINGS = {
    "device": "cpu",
    "optimizer": {"type": "adamw", "lr": 0.01, "betas": [0.8, 0.99]},
    "schedule": {"type": "cosine", "updates": 20},
    "clip_norm": 0.25,
}
needs_fortran = pytest.mark.skipif(not HOST.exists(), reason="this build found no Fortran with MPI")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.codes = nn.Linear(3, 2), nn.Embedding(3, 2)

    def forward(self, x, codes):
        y = self.layer(x) + self.codes(codes)
        return y, y.tanh().sum(1)


class Scored(nn.Linear):
    def forward(self, x, y):
        return (super().forward(x) - y).cosh().log().mean()


def closure(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))


def batch(update):
    x = ((7 * torch.arange(24) + 3 * update) % 17 - 8).view(8, 3) / 8
    return x, ((5 * torch.arange(16) + update) % 13 - 6).view(8, 2) / 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the model, its settings, and its weights after 20 updates in PyTorch and in C++."""
    folder = tmp_path_factory.mktemp("bindings")
    model = closure()
    torchloop.export(model, batch(0)[0], folder / "closure.pt2")
    (folder / "settings.json").write_text(json.dumps(SETTINGS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for x, y in map(batch, range(20)):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        schedule.step()
    save_file(copy.deepcopy(model.state_dict()), folder / "python.safetensors")
    (folder / "loss").write_text(str(loss.item()))
    drive("train_as_host", model=folder / "closure.pt2", out=folder / "cpp.safetensors")
    return folder


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run(CMAKE, "--install", BUILD, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


def host(folder, task, out="", launcher=(), model="closure.pt2", **options):
    return run(*launcher, HOST, task, model, "settings.json", out, cwd=folder, **options)


def assert_trained(folder, out, printed, from_cpp=0):
    assert distance(out, folder / "cpp.safetensors") <= from_cpp
    assert distance(out, folder / "python.safetensors") < 1e-5
    for loss in printed.split():
        assert float(loss) == pytest.approx(float((folder / "loss").read_text()), abs=1e-5)


def test_the_c_interface(folder):
    x, y = batch(0)
    torchloop.export(closure(0.5), x, folder / "noisy.pt2")
    torchloop.export(Pair(), (x, torch.arange(8) % 3), folder / "pair.pt2")
    torchloop.export(Scored(3, 2), (x, y), folder / "scored.pt2")
    run(BUILD / "bin/c_tests", cwd=folder)


def build_c(name, moved, folder):
    if not shutil.which("pkg-config"):
        pytest.skip("this machine has no pkg-config")
    search = {"PKG_CONFIG_PATH": str(next(moved.glob("lib*/pkgconfig")))}
    flags = run("pkg-config", "--cflags", "--libs", "torchloop-c", env=os.environ | search).stdout
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    run("cc", *strict, ROOT / f"tests/bindings/{name}.c", *flags.split(), "-o", folder / name)
    return folder / name


def test_a_c99_program_builds_with_pkg_config_alone_and_gives_the_bits_of_cpp(folder, moved):
    program = build_c("host", moved, folder)
    done = run(program, "closure.pt2", "settings.json", "c.safetensors", cwd=folder)
    assert_trained(folder, folder / "c.safetensors", done.stdout)


def test_a_prediction_allocates_nothing_and_takes_no_lock(folder, moved):
    layers = nn.Linear(17, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(64, 6), nn.Softmax(1))
    torchloop.export(model, torch.randn(4, 17), folder / "policy.pt2")
    program = build_c("counted", moved, folder)
    for rows in (1, 7, 512):
        first, later = map(int, run(program, folder / "policy.pt2", rows).stdout.split())
        assert first > 0 == later


@needs_fortran
@pytest.mark.parametrize("task", ["plain", "sections"])
def test_fortran_gives_the_bits_of_cpp(folder, tmp_path, task):
    done = host(folder, task, tmp_path / "out.safetensors")
    assert_trained(folder, tmp_path / "out.safetensors", done.stdout)
    assert not done.stderr


@needs_fortran
def test_ranks_with_five_cells_none_and_three_train_one_model(folder, tmp_path):
    done = host(folder, "ranks", tmp_path / "out.safetensors", mpirun(3))
    assert_trained(folder, tmp_path / "out.safetensors", done.stdout, from_cpp=1e-5)


@needs_fortran
def test_components_of_a_derived_type_are_used_where_they_lie(folder, tmp_path):
    errors = host(folder, "components", tmp_path).stdout.split()
    assert list(map(float, errors)) == [0, 0, 0]


@needs_fortran
def test_statistics_come_from_a_rank_with_cells_and_kept_arrays_need_as_many_ranks(
    folder, tmp_path
):
    x, model = batch(0)[0], tmp_path / "normed.pt2"
    torchloop.export(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), x, model)
    host(folder, "idle_first", tmp_path / "run", mpirun(3), model)
    found = load_file(tmp_path / "run/weights.safetensors")["0.running_mean"]
    assert found.tolist() == pytest.approx((0.1 * x.mean(0)).tolist(), abs=1e-6)
    fewer = host(folder, "idle_first", tmp_path / "run", mpirun(2), model, status="failure")
    assert "for 3 ranks, and this run has 2" in fewer.stderr


@needs_fortran
def test_predictions_and_the_jacobian_are_pytorchs(folder):
    model, x = closure(), batch(0)[0]
    parts = torch.vmap(torch.func.jacrev(model.eval()))(x), model(x), model(x[2])
    found = list(map(float, host(folder, "slopes").stdout.split()))
    assert found == pytest.approx(torch.cat([part.flatten() for part in parts]).tolist(), abs=1e-6)


@needs_fortran
def test_mistakes_are_named_in_fortrans_order_and_the_hosts_state_stays(folder):
    done = host(folder, "mistakes", status="failure", env=os.environ | {"OMP_NUM_THREADS": "5"})
    *messages, state = done.stdout.splitlines()
    expected = [
        "never created",
        "input 1 has the shape (8, 3), and must have (3, any)",
        "target 1 has the shape (2, 7), and must have (2, 8)",
        "must have real numbers of 32 or 64 bits, or integers",
        "takes 1 inputs",
        "checkpoints.directory",
    ]
    for message, part in zip(messages, expected, strict=True):
        assert part in message
    assert state.split() == ["0", "F", "T", "5"]
    assert "ERROR STOP torchloop: this trainer was never created, or has been" in done.stderr


@needs_fortran
def test_each_openmp_thread_has_its_own_predictor(folder):
    assert host(folder, "threads").stdout.split() == ["0"]


@needs_fortran
def test_of_two_threads_that_would_wait_for_other_ranks_one_fails(folder):
    (message,) = host(folder, "two_meetings", launcher=mpirun(2)).stdout.splitlines()
    assert "from one thread at a time" in message


@needs_fortran
def test_memory_stays_flat(folder):
    _, second, third = map(int, host(folder, "memory", 60).stdout.split())
    assert third - second < 64  # pages, over 120 creations and 60,000 calls


@needs_fortran
def test_the_solver_builds_from_an_install_and_ends_with_the_same_bits_if_killed(tmp_path, moved):
    example = ROOT / "examples/fortran"
    tools = ("CMAKE_Fortran_COMPILER", "MPI_Fortran_COMPILER")
    options = [f"-D{name}={cmake_setting(name)}" for name in tools]
    run(CMAKE, "-S", example, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={moved}", *options)
    run(CMAKE, "--build", tmp_path / "build")
    run(cmake_setting("TORCHLOOP_PYTHON"), example / "model.py", tmp_path / "model.pt2")
    command = [*mpirun(2), tmp_path / "build/fortran", "../model.pt2", example / "settings.json"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    whole.mkdir()
    broken.mkdir()
    last = run(*command, cwd=whole).stdout.splitlines()[-1]
    assert float(last.split()[-1]) < 0.02

    timed = ["timeout", 200, *command]
    with subprocess.Popen(map(str, timed), cwd=broken, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("step 1500"))
        rank = job.pid
        for _ in ("mpirun", "its first rank"):
            lists = Path(f"/proc/{rank}/task").glob("*/children")
            rank = int(" ".join(path.read_text() for path in lists).split()[0])
        os.kill(rank, signal.SIGKILL)
    assert job.returncode != 0
    printed = run(*command, cwd=broken).stdout.splitlines()
    assert printed[0].startswith("resumed at step")
    assert printed[-1] == last
    assert (broken / "run/metrics.csv").read_text() == (whole / "run/metrics.csv").read_text()
    found, expected = (
        torch.export.load(side / "run/model.pt2").state_dict for side in (broken, whole)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
