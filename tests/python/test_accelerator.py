"""Whole programs on an accelerator: the simulated one, or the GPUs under scripts/gpu-check."""

import json
import os
import signal
import struct

import numpy as np
import pytest
from conftest import (
    BUILD,
    ROOT,
    assert_same_run,
    cmake_setting,
    drive,
    mpirun,
    results,
    run,
    torchrun,
    weight_bytes,
)

GPUS = int(os.environ.get("TORCHLOOP_GPUS", 0))
DEVICE = "cuda" if GPUS else "sim"
EXAMPLES = sorted({path.parent.name for path in ROOT.glob("examples/*/main.cpp")} - {"starter"})
needs_gpu = pytest.mark.skipif(not GPUS, reason="it needs a GPU; scripts/gpu-check runs it")


def two_processes():
    if GPUS == 1:
        pytest.skip("NCCL needs a GPU for each process, and there is one")
    return torchrun() if GPUS else mpirun(2)


@pytest.mark.parametrize("capture", [0, 1])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, ranks, capture):
    options = {
        "launcher": two_processes() if ranks == 2 else (),
        "device": DEVICE,
        "capture": capture,
        "epochs": 4,
    }
    drive("long_run", out=tmp_path / "whole", **options)
    drive("long_run", out=tmp_path, mishap="kill", at=20, status="failure", **options)
    assert "epoch 1/4" not in drive("long_run", out=tmp_path, **options).stdout
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "whole")
    assert results(tmp_path) == results(tmp_path / "whole")


@pytest.mark.parametrize(("first", "then"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_a_checkpoint_moves_between_devices(tmp_path, first, then):
    options = {"epochs": 4, "noisy": 0}
    drive("long_run", out=tmp_path / "whole", **options)
    drive(
        "long_run",
        out=tmp_path,
        device=first,
        mishap="kill",
        at=20,
        status=-signal.SIGKILL,
        **options,
    )
    assert "epoch 1/4" not in drive("long_run", out=tmp_path, device=then, **options).stdout
    assert_same_run(tmp_path, tmp_path / "whole", [0], 1e-4)


@pytest.mark.parametrize(
    ("style", "width", "capture"),
    [("plain", 1100, 0), ("plain", 8, 1), ("sliced", 8, 1), ("two", 8, 0), ("own", 8, 0)],
)
def test_two_processes_train_as_one_on_the_cpu(tmp_path, style, width, capture):
    drive("weighted", out=tmp_path / "1", style=style, width=width)
    drive(
        "weighted",
        two_processes(),
        out=tmp_path,
        device=DEVICE,
        style=style,
        width=width,
        capture=capture,
    )
    # A recorded update reads its rate in fp32.
    assert_same_run(tmp_path, tmp_path / "1", [0, 1], 1e-6 if capture else 1e-10)


def test_sharding_and_synced_norms_train_as_one_process(tmp_path):
    drive("against_one", two_processes(), out=tmp_path, device=DEVICE)
    assert {name: e for name, e in results(tmp_path, 1).items() if e is None or e > 1e-9} == {}


def test_sharded_background_saves_resume_bit_for_bit(tmp_path):
    options = {"launcher": two_processes(), "device": DEVICE, "shard": 1, "background": 1}
    for name, stops in {"whole": [12], "broken": [6, 12]}.items():
        for updates in stops:
            drive("resharded", out=tmp_path / name, updates=updates, **options)
    assert weight_bytes(tmp_path / "broken") == weight_bytes(tmp_path / "whole")


def test_each_process_takes_a_device_of_its_own():
    printed = drive("describe", two_processes(), device=DEVICE).stdout
    assert sorted(line.split(",")[0] for line in printed.splitlines()) == [
        f"{DEVICE}:0",
        f"{DEVICE}:1",
    ]


@pytest.mark.parametrize("tensors", ["cpu", DEVICE])
def test_each_collective(tmp_path, tensors):
    """With one GPU, NCCL is a group of one."""
    size = 1 if GPUS == 1 else 2
    drive(
        "collectives",
        torchrun(processes=size) if GPUS else mpirun(size),
        out=tmp_path,
        device=DEVICE,
        tensors=tensors,
    )
    numbers = 10 * np.arange(size)[:, None] + np.arange(size)
    for rank in range(size):
        assert results(tmp_path, rank) == {
            "all_reduce": list(numbers.sum(0)),
            "reduce": list(numbers.sum(0)) if rank == size - 1 else [],
            "broadcast": list(numbers[-1]),
            "all_gather": list(numbers.flat),
            "reduce_scatter": [numbers.sum(0)[rank]],
        }


def export_language_model(folder):
    """What examples/from_python/export.py writes, for a machine with PyTorch alone."""
    import numpy as np
    import torch
    import torchloop
    from torch import nn

    rows = torch.randint(50, (16, 9))
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), layer, nn.Linear(16, 50))
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    torchloop.export(model, (rows[:, 1:],), folder / "model.pt2", dynamic_shapes=shapes)
    for name in ("train", "valid"):
        np.save(folder / name, rows.numpy())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The examples' files, made up, since a GPU machine may have no network."""
    folder = tmp_path_factory.mktemp("inputs")
    random = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels = random.integers(10, size=640, dtype=np.uint8)
        images = random.integers(128, size=(640, 784), dtype=np.uint8) + 12 * labels[:, None]
        (folder / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 640, 28, 28) + images.tobytes()
        )
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 640) + labels.tobytes()
        )
    drive("new_resnet", save=folder / "resnet.safetensors")
    export_language_model(folder)
    return {
        "from_python": ["--model", folder],
        "fashion_mnist": ["--data", folder],
        "finetune": ["--data", folder, "--weights", folder / "resnet.safetensors"],
        "pinn": ["--lbfgs-updates", 6],
        "text": ["--data", ROOT / "LICENSE"],
    }


@needs_gpu
@pytest.mark.parametrize(
    "flags", ["", "--capture", "--capture --precision bf16", "--compile", "--precision fp16"]
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(tmp_path, inputs, name, flags):
    if name == "pinn" and "precision" in flags:
        pytest.skip("it computes in double")
    if name == "in_situ" and cmake_setting("MPIEXEC_EXECUTABLE").endswith("NOTFOUND"):
        pytest.skip("this build found no MPI")
    words = [
        *inputs.get(name, []),
        *flags.split(),
        "--epochs",
        6,
        "--json",
        tmp_path / "report.json",
    ]
    run(BUILD / "bin" / name, "--device", DEVICE, *words)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["device"].startswith(DEVICE)
    losses = report["metrics"].get("train/loss", [])
    assert (name == "devices") != bool(losses)
    assert None not in losses  # which is how JSON has NaN
