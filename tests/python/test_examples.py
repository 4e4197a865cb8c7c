import gzip
import json
import os
import pty
import signal
import struct
import subprocess

import pytest
from conftest import BUILD, DATA, ROOT, run

NAMES = [
    f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
]


def example(folder, name, *flags):
    """Runs an example. Returns its JSON, with what it printed."""
    done = run(BUILD / "bin" / name, *flags, "--json", folder / "report.json")
    report = json.loads((folder / "report.json").read_text())
    assert report["device"]
    assert report["seconds"] > 0
    assert (name == "devices") != bool(report["metrics"].get("train/loss"))
    return report | {"printed": done.stdout}


@pytest.fixture(scope="module")
def idx():
    """The first 2560 training and 500 test samples, as the bytes of four files."""
    files = {}
    for name in NAMES:
        count = 2560 if name.startswith("train") else 500
        with gzip.open(DATA / f"{name}.gz") as file:
            header = file.read(16 if "images" in name else 8)
            files[name] = (
                header[:4]
                + struct.pack(">I", count)
                + header[8:]
                + file.read(count * (784 if "images" in name else 1))
            )
    return files


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_fashion_mnist_learns_and_prints_a_line_an_epoch(tmp_path):
    report = example(tmp_path, "fashion_mnist", "--epochs", 1)
    assert report["metrics"].keys() == {
        "train/loss",
        "train/accuracy",
        "valid/loss",
        "valid/accuracy",
    }
    assert 0.75 < report["metrics"]["valid/accuracy"][0] < 0.8  # PyTorch: 0.768
    assert sum(line.startswith("epoch") for line in report["printed"].splitlines()) == 1
    assert report["printed"].replace("\n", "").isprintable()


def test_a_terminal_gets_a_bar(tmp_path, idx):
    reader, terminal = pty.openpty()
    flags = ["--data", write(tmp_path, idx), "--epochs", "1", "--batch-size", "4"]
    with subprocess.Popen([BUILD / "bin/fashion_mnist", *flags], stdout=terminal) as process:
        os.close(terminal)
        shown = b""
        while b" left " not in shown or not shown.endswith(b"\x1b[K"):
            shown += os.read(reader, 4096)
        process.terminate()
    assert b"\repoch 1/1 [" in shown
    assert b"samples/s  train/" in shown


def test_idx_files_as_people_have_them(tmp_path, idx):
    write(tmp_path / "plain", idx)
    write(
        tmp_path / "vision/FashionMNIST/raw",
        {f"{name}.gz": gzip.compress(data, 1) for name, data in idx.items()},
    )
    write(tmp_path / "dotted", {name.replace("-idx", ".idx"): data for name, data in idx.items()})
    first, *others = (
        example(tmp_path, "fashion_mnist", "--updates", 2, "--data", tmp_path / layout)["metrics"]
        for layout in ("plain", "vision", "dotted")
    )
    assert others == [first, first]


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (NAMES[3], None, "missing"),
        (NAMES[0], lambda _: b"", "empty"),
        (NAMES[0], lambda data: data[:-1], "truncated"),
        (NAMES[0], lambda data: gzip.compress(data, 1)[:-40], "truncated"),
        (NAMES[0], lambda data: data + b"x", "more bytes"),
        (NAMES[0], lambda data: data[:4] + b"\xff" * 4 + data[8:], "limit"),
        (NAMES[2], lambda _: b"<html>", "not an IDX file"),
        (NAMES[1], lambda data: data[:4] + struct.pack(">I", 1) + b"\0", "2560 images"),
        (NAMES[1], lambda data: data[:-1] + b"\x0a", "label 10"),
    ],
)
def test_a_bad_idx_file_is_named_in_one_line(tmp_path, idx, name, spoil, cause):
    write(tmp_path, idx)
    if spoil:
        write(tmp_path, {name: spoil(idx[name])})
    else:
        (tmp_path / name).unlink()
    (line,) = run(BUILD / "bin/fashion_mnist", "--data", tmp_path, status=1).stderr.splitlines()
    assert name in line
    assert cause in line.partition(name)[2]


@pytest.mark.parametrize(
    ("name", "flags"),
    [("fashion_mnist", ["--epochs", 4]), ("online", ["--epochs", 3]), ("sac", ["--epochs", 3])],
)
def test_an_interrupted_run_ends_with_the_same_weights(tmp_path, idx, name, flags):
    command = [BUILD / "bin" / name, *flags, "--save-every", 70]
    command += ["--data", write(tmp_path / "data", idx)] if name == "fashion_mnist" else []
    run(*command, "--out", tmp_path / "whole")
    with subprocess.Popen(
        [*map(str, command), "--out", tmp_path / "broken"], stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("epoch 1"))
        process.send_signal(signal.SIGINT)
        assert "stopped by StopOnSignal" in process.stdout.read()
    assert not (tmp_path / "broken/weights.safetensors").exists()
    run(*command, "--out", tmp_path / "broken")
    assert (tmp_path / "broken/model.pt2").exists()
    for file in ("weights.safetensors", "metrics.csv"):
        assert (tmp_path / "broken" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


def test_linear_regression_converges_in_3000_epochs_and_not_in_500(tmp_path):
    early = example(tmp_path, "linear_regression", "--out", tmp_path, "--save-every", 1000)
    assert 26 < early["metrics"]["train/loss"][499] < 37
    assert "--epochs 3000" in early["printed"]
    assert early["printed"].count("\nepoch ") == 50
    late = example(
        tmp_path, "linear_regression", "--out", tmp_path, "--save-every", 1000, "--epochs", 3000
    )
    assert late["metrics"]["train/loss"][2999] == pytest.approx(4, abs=0.02)
    assert [*late["weight"], late["bias"]] == pytest.approx([2, -3, 10], abs=0.01)
    assert late["test_loss"] == pytest.approx(4, abs=0.6)


def test_simple_cnn(tmp_path):
    report = example(tmp_path, "simple_cnn", "--capture")
    assert len(report["epoch_seconds"]) == len(report["metrics"]["train/loss"]) == 5
    assert report["metrics"]["train/loss"][-1] < report["metrics"]["train/loss"][0]


def test_unet(tmp_path):
    report = example(tmp_path, "unet", "--epochs", 3)
    assert report["metrics"]["train/loss"][2] < report["metrics"]["train/loss"][0]
    assert ("no accelerator here" in report["printed"]) == (list(report["devices"]) == ["cpu"])


def test_devices(tmp_path):
    report = example(tmp_path, "devices", "--device", "cpu", "--precision", "bf16")
    assert report["devices"]["cpu"]["memory"] > 1e8
    assert "CUDA_VISIBLE_DEVICES" in report["printed"]
    assert (
        "the devices are: cpu" in run(BUILD / "bin/devices", "--device", "cuda:99", status=1).stderr
    )


def test_text_learns_the_same_from_a_windows_file(tmp_path):
    text = (ROOT / "LICENSE").read_text()
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    report = example(
        tmp_path, "text", "--data", ROOT / "LICENSE", "--epochs", 3, "--out", tmp_path / "run"
    )
    assert (tmp_path / "run/model.pt2").exists()
    assert report["metrics"]["train/loss"][-1] < 3.2  # guessing gives 5.5
    assert len(report["samples"]) == 3
    assert (
        example(tmp_path, "text", "--data", tmp_path / "windows.txt", "--epochs", 3)["metrics"]
        == report["metrics"]
    )


def test_gan_learns(tmp_path):
    report = example(tmp_path, "gan", "--epochs", 10)
    assert report["distance_after"] < 0.05 < 1 < report["distance_before"]


def test_sac_learns(tmp_path):
    assert example(tmp_path, "sac")["return"] > -200  # with no torque it is below -1,100


def test_online_learns(tmp_path):
    report = example(tmp_path, "online")
    assert report["return_before"] < -40 < -15 < report["return_after"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("linear_regression", "--epochs 12"),
        ("gan", "--updates 12"),
        ("online", "--updates 12"),
        ("sac", "--updates 12"),
        ("pinn", "--updates 12 --lbfgs-updates 1"),
        ("simple_cnn", "--updates 2"),
        ("text", f"--updates 2 --data {ROOT / 'LICENSE'}"),
    ],
)
def test_an_example_gives_the_same_loss_compiled(tmp_path, name, flags):
    losses = []
    for choice in ("--no-compile", "--compile"):
        done = run(BUILD / "bin" / name, *flags.split(), choice, "--json", tmp_path / "report.json")
        assert "compiled:" not in done.stderr
        losses.append(json.loads((tmp_path / "report.json").read_text())["metrics"]["train/loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
