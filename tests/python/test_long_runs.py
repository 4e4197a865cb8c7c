import csv
import os
import random
import signal
import subprocess

import pytest
from conftest import DRIVER, distance, drive, results, weight_bytes
from safetensors import safe_open
from safetensors.numpy import load_file


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    drive("long_run", out=folder)
    assert results(folder)["stopped_by"] == "EarlyStopping"
    return folder


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    moments = random.Random(0)
    for kill in range(30):
        in_save = kill % 3 == 2
        mishap = (
            {"mishap": "kill_in_save", "bytes": moments.randint(3000, 12_000)}
            if in_save
            else {"mishap": "kill"}
        )
        drive("long_run", out=folder, at=moments.randint(1, 16), status=-signal.SIGKILL, **mishap)
        assert bool(list(folder.glob("*.partial"))) == in_save
    drive("long_run", out=folder)
    return folder


def test_thirty_kills_change_no_bit(unbroken, killed):
    assert weight_bytes(killed) == weight_bytes(unbroken)
    assert results(killed) == results(unbroken)
    assert (killed / "best.safetensors").read_bytes() == (
        unbroken / "best.safetensors"
    ).read_bytes()
    assert not list(killed.glob("*.partial"))


def test_the_best_checkpoint_is_of_the_lowest_validation_loss(killed):
    losses = [record for record in results(killed)["history"] if record[0] == "valid/loss"]
    _, epoch, updates, _ = min(losses, key=lambda record: record[3])
    best = load_file(killed / "best.safetensors")
    assert 1 < epoch < len(losses)
    assert (best["trainer/0/epochs"], best["optimizer/opt/updates"]) == (epoch, updates)


def test_the_csv_has_each_row_once(unbroken, killed):
    with (killed / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    cells = [
        [name, int(row["epoch"]), int(row["updates"]), float(row[name])]
        for row in rows
        for name in list(row)[2:]
    ]
    assert cells == results(unbroken)["history"]


def test_tensorboard_reads_each_point_once(unbroken, killed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(killed / "tensorboard")).Reload()
    for name in ("train/loss", "valid/accuracy"):
        expected = [record for record in results(unbroken)["history"] if record[0] == name]
        assert [event.step for event in reader.Scalars(name)] == [record[2] for record in expected]
        assert [event.value for event in reader.Scalars(name)] == pytest.approx(
            [record[3] for record in expected]
        )


def test_python_opens_a_checkpoint(unbroken):
    with safe_open(max(unbroken.glob("checkpoint-*")), "np") as file:
        assert file.metadata()["torchloop"] == "3"
        assert file.get_tensor("model/net/0.weight").shape == (16, 4)
        assert (
            file.get_tensor("optimizer/opt/state/net/0.weight/step") == results(unbroken)["updates"]
        )


def test_a_signal_saves_and_a_second_interrupt_ends_the_process(tmp_path, unbroken):
    drive("long_run", out=tmp_path, mishap="interrupt_twice", at=9, status=-signal.SIGINT)
    assert "stopped by StopOnSignal" in drive("long_run", out=tmp_path, mishap="term", at=30).stdout
    drive("long_run", out=tmp_path)
    assert distance(tmp_path / "0.safetensors", unbroken / "0.safetensors") == 0
    assert results(tmp_path) == results(unbroken)


def test_an_interrupt_saves_though_it_also_ends_the_reader_of_the_output(tmp_path):
    """As on `./train | tee log`."""
    reader, writer = os.pipe()
    os.close(reader)
    words = [DRIVER, "long_run", f"out={tmp_path}", "mishap=interrupt", "at=13"]
    assert subprocess.run(words, stdout=writer, timeout=60).returncode == 0
    os.close(writer)
    assert results(tmp_path)["stopped_by"] == "StopOnSignal"
    assert (tmp_path / "checkpoint-00000007.safetensors").exists()


def test_a_last_background_save_that_fails_ends_the_program_with_its_cause(tmp_path):
    drive("save_and_leave", path=tmp_path / "state")
    assert (
        "was not written" in drive("save_and_leave", path=tmp_path / "state/below", status=1).stderr
    )
