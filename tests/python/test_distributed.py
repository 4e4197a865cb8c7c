import shutil
import time

import pytest
from conftest import (
    BUILD,
    assert_same_run,
    distance,
    drive,
    mpirun,
    results,
    run,
    torchrun,
    weight_bytes,
)
from safetensors.numpy import load_file


# At a width of 1100 the gradients fill several buckets, which MPI sums in shares.
@pytest.mark.parametrize(
    ("style", "width", "sizes"),
    [
        ("plain", 8, [2, 3]),
        ("plain", 1100, [2, 3]),
        *[(style, 8, [3]) for style in ("sliced", "twice", "two", "own")],
    ],
)
def test_any_number_of_ranks_trains_alike(tmp_path, style, width, sizes):
    drive("weighted", out=tmp_path / "1", style=style, width=width)
    for size in sizes:
        drive("weighted", mpirun(size), out=tmp_path / str(size), style=style, width=width)
        assert_same_run(tmp_path / str(size), tmp_path / "1", range(size), 1e-10)


def test_each_collective_of_mpi(tmp_path):
    drive("collectives", mpirun(3), out=tmp_path)
    for rank in range(3):
        assert results(tmp_path, rank) == {
            "all_reduce": [30, 33, 36],
            "reduce": [30, 33, 36] if rank == 2 else [],
            "broadcast": [20, 21, 22],
            "all_gather": [0, 1, 2, 10, 11, 12, 20, 21, 22],
            "reduce_scatter": [30 + 3 * rank],
        }


def test_the_small_cases(tmp_path):
    drive("cases", mpirun(2), out=tmp_path)
    assert weight_bytes(tmp_path, 0) == weight_bytes(tmp_path, 1)
    weights = load_file(tmp_path / "1.safetensors")
    assert weights["one_rank"] == pytest.approx(1 * (1 - 0.1 * 0.5) - 0.1)
    assert weights["no_rank"] == 1
    assert weights["norm.running_mean"] == pytest.approx(0.1 * (1 + 3) / 2)
    assert results(tmp_path, 0)["dropout"] != results(tmp_path, 1)["dropout"]
    for found in (results(tmp_path, 0), results(tmp_path, 1)):
        assert found["accuracy"] == 1 / 5
        assert found["counted"] == 5 + 5  # in the step, and in a loop of its own
        assert found["collectives"] == [0.5 + 1.5, 3 * 6, 2 * (2**60 + 1), 2]
        assert "a sum of Float[1], but rank 1 has a sum of Float[2]" in found["failures"][0]
        assert "on the first" in found["failures"][1]
        assert found["uneven"] == pytest.approx(-((4 + 3 * 8) / 4 + (10 + 30) / 2 + 100))
        assert (
            "net/weight Float[2, 2], but rank 1 has net/weight Float[3, 2]" in found["other_model"]
        )
        assert "[0.5, 0, 0, 0]" in found["other_momentum"]
        assert "batch_size 3" in found["other_batch_size"]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_random_loss_with_padding_gives_one_plain_pass(tmp_path, size):
    drive("random_losses", mpirun(size), out=tmp_path)
    errors = dict(enumerate(results(tmp_path, size - 1)))
    assert len(errors) == 70
    assert {seed: error for seed, error in errors.items() if error is None or error > 1e-10} == {}


def test_each_batch_counts_by_its_own_share_or_all_ranks_fail(tmp_path):
    drive("shares", mpirun(2), out=tmp_path, timeout=20)
    for found in (results(tmp_path, 0), results(tmp_path, 1)):
        for name, means in {
            "collected_alike": 3 + 12,
            "collected_with_weights": 4.5 + 12,
            "beside_a_collected_set": 3 + 10.5,
            "ahead_alike": 3 + 12 + 21,
            "own_batches_alike": 2 * (1 + 2 * 2) / 3,
            "nan_on_one": 3,
            "nested": 3 + 12 + 2 * 1.5,
            "in_turn": 3 + 12 + 1.5 + 7.5,
            "interleaved_alike": 2 * (3 + 12),
            "not_sharded": (1 + 2 + 6) / 3 + 35 + 500,
            "rounded_apart": 2,
            "made_anew_on_one": 2 + 2,
            "apart_by_chance": 1,
            "noisy": 1,
            "fp16_overflow_on_one": 3,
            "expanded_buffer": 5.5,
        }.items():
            assert found[name] == pytest.approx(-means), name
        for name, advice in {
            "collected_unlike": "Give backward a .weight",
            "interleaved_unlike": "Give backward a .weight",
            "ahead_unlike": "Give backward a .weight",
            "own_batches_ahead": "Give backward a .weight",
            "copies_afterwards": "Give backward a .weight",
            "summed_lambda": "tl::WeightedMean",
            "resized_buffer": "rank 1 has net/cache Float[1002]",
            "other_data": ".shard = false",
            "other_data_in_own_loop": ".shard = false",
            "other_pressures": ".shard = false",
            "other_and_noisy": ".shard = false",
            "other_samples": ".shard = false",
            "other_size_in_own_loop": "rank 1 has a Loader of 5 samples",
            "batch_norm_share": "drop_last",
            "batch_norm_slice": "micro_batch",
        }.items():
            assert advice in str(found[name]), name
        assert max(found["recompute"]) < 1e-12
        assert found["keeps_its_bits"]
        assert found["lengths_resume"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    printed = drive("long_run", mpirun(2), out=folder, epochs=4).stdout
    assert printed.count("epoch 4/4") == 1
    assert len(list((folder / "tensorboard").iterdir())) == 1
    return folder


@pytest.mark.parametrize(("mishap", "reason"), [("stop", "the victim"), ("term", "StopOnSignal")])
def test_one_rank_stops_all_after_the_same_update(tmp_path, mishap, reason):
    drive("long_run", mpirun(2), out=tmp_path, mishap=mishap, victim=1, at=7)
    for rank in (0, 1):
        assert (results(tmp_path, rank)["stopped_by"], results(tmp_path, rank)["updates"]) == (
            reason,
            4,
        )
    assert (tmp_path / "checkpoint-00000004.safetensors").exists()


@pytest.mark.parametrize("mishap", ["kill", "throw", "hang"])
def test_a_failing_rank_ends_the_job_which_then_resumes(tmp_path, unbroken, mishap):
    start = time.monotonic()
    failed = drive(
        "long_run",
        mpirun(2),
        out=tmp_path,
        epochs=4,
        timeout=5,
        mishap=mishap,
        victim=1,
        at=20,
        status="failure",
    )
    assert time.monotonic() - start < 60  # the victim would hang for five minutes
    assert {"kill": "signal 9", "throw": "the victim throws", "hang": "timeout of 5 s"}[
        mishap
    ] in failed.stderr
    drive("long_run", mpirun(2), out=tmp_path, epochs=4)
    assert_same_run(tmp_path, unbroken, [0, 1], 0)


def test_a_checkpoint_resumes_on_other_numbers_of_ranks(tmp_path):
    options = {"epochs": 4, "noisy": 0}
    drive("long_run", mpirun(2), out=tmp_path / "whole", **options)
    drive(
        "long_run",
        mpirun(2),
        out=tmp_path / "1",
        mishap="kill",
        victim=1,
        at=20,
        status="failure",
        **options,
    )
    assert (tmp_path / "1/checkpoint-00000009.safetensors").exists()
    shutil.copytree(tmp_path / "1", tmp_path / "3")
    for size in (1, 3):
        assert (
            "epoch 1/4"
            not in drive("long_run", mpirun(size), out=tmp_path / str(size), **options).stdout
        )
        assert_same_run(tmp_path / str(size), tmp_path / "whole", range(size), 1e-5)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 2), (3, 2)])
def test_partial_sums_resume_to_the_same_total(tmp_path, before, after):
    drive("totals", mpirun(before), out=tmp_path, at=4)
    assert results(tmp_path) == [sum(range(24)), 24, 24, before]
    drive("totals", mpirun(after), out=tmp_path)
    assert results(tmp_path) == [sum(range(60)), 60, 60, before]


def test_a_program_with_phases_resumes_on_two_ranks(tmp_path):
    drive("phases", mpirun(2), out=tmp_path / "whole")
    drive("phases", mpirun(2), out=tmp_path, at=12)
    assert results(tmp_path)["stopped_by"] == ["rank 1", "later", "later"]
    drive("phases", mpirun(2), out=tmp_path)
    assert results(tmp_path)["stopped_by"] == ["rank 1", "", ""]
    assert ["train/late", 1, 5, 3] in results(tmp_path)["history"]
    assert_same_run(tmp_path, tmp_path / "whole", [0, 1], 0)


def test_a_host_program_trains_a_model_on_each_communicator(tmp_path):
    drive("embedded", mpirun(4), out=tmp_path / "embedded")
    for half in (0, 1):
        drive("weighted", out=tmp_path / str(half), width=8 + half)
        assert_same_run(tmp_path / "embedded", tmp_path / str(half), [half, half + 2], 1e-10)


def test_torchrun_restarts_a_killed_job(tmp_path, unbroken):
    launcher = torchrun("--max-restarts", 1)
    done = drive(
        "long_run",
        launcher,
        engine="store",
        timeout=8,
        out=tmp_path,
        epochs=4,
        mishap="kill",
        victim=1,
        at=20,
        once=1,
    )
    assert len(list((tmp_path / "tensorboard").iterdir())) == 2
    assert done.stdout.count("epoch 1/4") == 1
    assert_same_run(tmp_path, unbroken, [0, 1], 0)


def test_torchrun_on_a_cpu_says_to_use_mpirun():
    assert "with mpirun" in drive("describe", torchrun(), status="failure").stderr


def test_launchers_are_told_by_their_variables():
    step = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}
    assert (
        "srun started this process as one of 4" in drive("without_group", env=step, status=1).stderr
    )
    assert (
        "torchrun started"
        in drive("without_group", env=step | {"RANK": "0", "WORLD_SIZE": "2"}, status=1).stderr
    )
    assert (
        "WORLD_SIZE"
        in drive("without_group", env={"RANK": "0", "WORLD_SIZE": "two"}, status=1).stderr
    )
    assert (
        "rank" not in drive("without_group", env={"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}).stdout
    )
    assert "rank" not in drive("describe", engine="alone", env=step).stdout


def test_inherited_variables_never_make_each_process_the_first():
    assert "RANK is not set" in drive("describe", env={"WORLD_SIZE": "4"}, status=1).stderr
    for inherited in (
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "0", "WORLD_SIZE": "2"},
        {"WORLD_SIZE": "2"},
    ):
        printed = drive("describe", mpirun(2), env=inherited).stdout
        assert "rank 0 of 2" in printed
        assert "rank 1 of 2" in printed
    inside = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "job"}
    assert "WORLD_SIZE is 1" in drive("describe", mpirun(2), env=inside, status="failure").stderr


def test_mpi_sends_more_than_one_call_can_and_heeds_its_thread_level(tmp_path):
    drive("mpi_limits", mpirun(3), out=tmp_path, device="sim")
    for rank in range(3):
        found = results(tmp_path, rank)
        assert found["all_gather"] == [100 * other + i for other in range(3) for i in range(7)]
        assert found["reduce_scatter"] == [300 + 3 * (7 * rank + i) for i in range(7)]
        assert "MPI_THREAD_SERIALIZED" in found["other_thread"]
        assert "MPI_THREAD_SERIALIZED" in found["accelerator"]


def test_the_main_job_on_two_ranks(tmp_path):
    for size in (1, 2):
        run(
            *mpirun(size),
            BUILD / "bin/fashion_mnist",
            "--device",
            "cpu",
            "--updates",
            20,
            "--out",
            tmp_path / str(size),
        )
    assert distance(tmp_path / "1/weights.safetensors", tmp_path / "2/weights.safetensors") < 1e-5
