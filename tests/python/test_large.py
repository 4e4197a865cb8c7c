"""Sharded optimizers and their checkpoints, synced BatchNorm, and what an update sends."""

import os
import random
import shutil

import pytest
from conftest import ROOT, assert_same_run, distance, drive, mpirun, results


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_any_number_of_ranks_gives_one_processs_weights(tmp_path, size):
    drive("against_one", mpirun(size), out=tmp_path)
    for rank in range(size):
        errors = results(tmp_path, rank)
        assert len(errors) == 30
        assert {name: e for name, e in errors.items() if e is None or e > 1e-10} == {}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    drive("resharded", out=folder, updates=36)
    return folder


def test_a_checkpoint_resumes_under_any_other_sharding(tmp_path, whole):
    stages = [(2, 1, 0), (3, 1, 0), (3, 1, 1), (1, 0, 0), (4, 1, 1), (2, 0, 0)]
    for number, (size, shard, channels_last) in enumerate(stages, 1):
        drive(
            "resharded",
            mpirun(size),
            out=tmp_path,
            updates=6 * number,
            shard=shard,
            channels_last=channels_last,
            background=number % 2,
            find_lr=int(number == 2),
        )
        if shard:  # the parts of the two checkpoints that are kept, and no others
            assert [len(list(parts.iterdir())) for parts in tmp_path.glob("*.parts")][-2:] == [
                size
            ] * 2
    assert distance(tmp_path / "1.safetensors", whole / "0.safetensors") < 1e-10


def test_several_optimizers_resume_to_the_same_bits(tmp_path):
    for name, stops in {"whole": [21], "broken": [15, 21]}.items():
        for updates in stops:
            drive("resharded", mpirun(2), out=tmp_path / name, updates=updates, shard=1)
    assert_same_run(tmp_path / "broken", tmp_path / "whole", [0, 1], 0)


def test_a_stored_checkpoint_with_parts_still_resumes(tmp_path, whole):
    shutil.copytree(ROOT / "tests/data/checkpoints-v2-parts", tmp_path, dirs_exist_ok=True)
    drive("resharded", out=tmp_path, updates=36)
    assert_same_run(tmp_path, whole, [0], 1e-6)


def test_a_missing_or_damaged_part_damages_the_whole_checkpoint(tmp_path, whole):
    drive("resharded", mpirun(2), out=tmp_path / "start", updates=6, shard=1)
    for harm, cause in {
        "missing": "missing",
        "flipped": "checksum",
        "swapped": "another process",
    }.items():
        folder = shutil.copytree(tmp_path / "start", tmp_path / harm)
        part = next(folder.glob("checkpoint-00000006.*.parts")) / "1.safetensors"
        data = part.read_bytes()
        part.unlink()
        if harm == "flipped":
            part.write_bytes(data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])
        if harm == "swapped":
            shutil.copy(part.with_stem("0"), part)
        warned = drive("resharded", mpirun(2), out=folder, updates=36, shard=1).stderr
        assert cause in warned
        assert "resuming from checkpoint-00000003" in warned
        assert (folder / "checkpoint-00000006.safetensors.damaged").exists()
        assert distance(folder / "0.safetensors", whole / "0.safetensors") < 1e-10


def test_an_update_sends_only_what_it_must(tmp_path):
    drive("traffic", mpirun(2), out=tmp_path)
    for rank in (0, 1):
        found = results(tmp_path, rank)
        # Each optimizer's bucket in its own backward pass, one message for both, the buffer
        # that changes, and the callbacks' requests.
        kinds = ["all_reduce", "minimized"] * 2 + ["all_reduce", "broadcast", "all_reduce"]
        assert [kind for kind, _ in found["update"]] == kinds
        assert ["broadcast", 3 * 4] in found["update"]
        assert found["buffers"] == [5, 20]
        # The biases' bucket is complete last, and the weights' gradients do not pile up behind it.
        assert found["before_stem"].count(["reduce_scatter", 512 * 512 * 4]) >= 2


def test_the_small_cases(tmp_path):
    drive("large_cases", mpirun(2), out=tmp_path, timeout=20)
    for found in (results(tmp_path, 0), results(tmp_path, 1)):
        assert found["fp16"] == [1, -1, -4]
        assert found["own_state"] == 32
        assert "cannot" in found["failed_part"]
        assert "share one file system" in found["unseen_part"]
        assert "save: all processes must" in found["alone"]
        assert "synced BatchNorm" in found["norm_alone"]
        assert "micro_batch" in found["slices"]
        assert "the whole group's batch" in found["one_sample"]
        assert found["running_mean"] == pytest.approx(10 * (1 - 0.9**2))
    assert not (tmp_path / "other/new").exists()
    # The copy's, the last whole save's, and rank 0's part of the one that failed.
    assert len(list(tmp_path.glob("own/*.parts"))) == 3


def test_random_kills_during_saves_resume_to_the_same_bits(tmp_path):
    """TORCHLOOP_KILLS=300 is the long version, and TORCHLOOP_SEED picks other moments."""
    choose = random.Random(os.environ.get("TORCHLOOP_SEED", "0"))
    kills, cut_short = int(os.environ.get("TORCHLOOP_KILLS", "4")), 0
    options = {"epochs": 8, "shard": 1, "sync": 1, "timeout": 20}
    launcher = [*mpirun(3), "--mca", "odls_base_sigkill_timeout", 0]
    drive("long_run", launcher, out=tmp_path / "whole", **options)
    for first in range(0, kills, 4):
        folder = tmp_path / str(first)
        for attempt in range(4):
            drive(
                "long_run",
                launcher,
                out=folder,
                background=attempt % 2,
                mishap="kill_in_parts",
                victim=choose.randrange(3),
                at_save=choose.randint(1, 3),
                microseconds=int(2 ** choose.uniform(0, 16)),
                status="failure",
                **options,
            )
            whole_files = len(list(folder.glob("*.safetensors")))
            cut_short += len(list(folder.glob("*.parts"))) > whole_files
        drive("long_run", launcher, out=folder, background=1, **options)
        assert_same_run(folder, tmp_path / "whole", range(3), 0)
        assert len(list(folder.glob("*.parts"))) == 3  # of the two newest and the best
        assert not list(folder.rglob("*.partial"))
    print(f"{cut_short} of {kills} kills left parts with no checkpoint")


def test_a_signal_ends_with_a_whole_background_checkpoint(tmp_path):
    options = {"out": tmp_path, "shard": 1, "background": 1, "epochs": 2}
    drive("long_run", mpirun(2), mishap="term", victim=1, at=7, **options)
    assert (results(tmp_path)["stopped_by"], results(tmp_path)["updates"]) == ("StopOnSignal", 4)
    assert len(list(next(tmp_path.glob("checkpoint-00000004.*.parts")).iterdir())) == 2
    assert (tmp_path / "checkpoint-00000004.safetensors").exists()
