"""Whole-set metrics, optimizers and streams, against scikit-learn and PyTorch and across ranks."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD, assert_same_run, drive, mpirun, results, run, weight_bytes
from scipy.special import log_softmax, softmax
from sklearn import metrics

AREAS = {"auroc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}


def launcher(ranks):
    return mpirun(ranks) if ranks > 1 else ()


def classification_cases(random):
    """Name, output, target and expected value. Scores have ties, and class 3 is absent."""
    logits = random.integers(-2, 3, (61, 5)) + np.arange(5) / 8
    classes = random.choice([0, 1, 2, 4], 61)
    padded = np.where(random.random(61) < 0.2, -100, classes)
    kept = padded >= 0
    answers = np.where(kept, classes > 1, -100)
    labels = (random.random((61, 5)) < 0.4).astype(float)
    chances = softmax(logits, 1)
    sequences = logits[:60].reshape(20, 3, 5).transpose(0, 2, 1), padded[:60].reshape(20, 3)
    one_hot = np.eye(5)[classes]

    def of_classes(rows, name):
        if name == "macro_f1":
            return metrics.f1_score(classes[rows], logits[rows].argmax(1), average="macro")
        if name == "perplexity":
            return np.exp(-log_softmax(logits, 1)[rows, classes[rows]].mean())
        return np.mean([AREAS[name](classes[rows] == c, chances[rows, c]) for c in (0, 1, 2, 4)])

    rows = np.flatnonzero(kept)
    for name in [*AREAS, "macro_f1", "perplexity"]:
        # Probabilities that tie only by arithmetic may round apart, so ties are of whole rows.
        if name in AREAS:
            logits[:] = random.normal(size=(12, 5))[random.integers(12, size=61)]
            chances[:] = softmax(logits, 1)
        yield f"classes.{name}", logits, padded, of_classes(rows, name)
        yield f"sequences.{name}", *sequences, of_classes(rows[rows < 60], name)
        yield f"one_hot.{name}", logits, one_hot, of_classes(np.arange(61), name)
    score = logits[:, 1]
    for name, area in AREAS.items():
        yield f"chances.{name}", chances, padded, of_classes(rows, name)
        yield f"one_score.{name}", score[:, None], answers, area(answers[kept], score[kept])
        yield f"labels.{name}", logits, labels, area(labels, logits, average="macro")
    f1 = metrics.f1_score(answers[kept], score[kept] > 0, average="macro")
    yield "one_logit.macro_f1", score, answers, f1
    yield "one_chance.macro_f1", 1 / (1 + np.exp(-score)), answers, f1
    yield "labels.macro_f1", logits, labels, metrics.f1_score(labels, logits > 0, average="macro")


def regression_cases(random):
    truth = random.normal(size=(61, 3)) * [1, 5, 0] + [1e7, 0, 2]
    guess = truth + random.normal(size=(61, 3))
    yield "columns.r2", guess, truth, metrics.r2_score(truth, guess)
    gaps = np.where(random.random(61) < 0.3, np.nan, truth[:, 0])
    known = ~np.isnan(gaps)
    yield "gaps.r2", guess[:, 0], gaps, metrics.r2_score(gaps[known], guess[known, 0])
    yield "own.median", guess[:, 1], truth[:, 1], np.median(guess[:, 1] - truth[:, 1])


@pytest.mark.parametrize(("ranks", "device"), [(1, "cpu"), (2, "sim"), (3, "cpu")])
def test_metrics_equal_scikit_learns(tmp_path, ranks, device):
    random = np.random.default_rng(ranks)
    arrays, expected = {}, {}
    for cases in (classification_cases, regression_cases):
        for name, output, target, value in cases(random):
            arrays |= {f"{name}.output": output.copy(), f"{name}.target": target}
            expected[name] = pytest.approx([value] * 3, abs=1e-6)
    np.savez(tmp_path / "cases.npz", **arrays)
    drive("set_metrics", launcher(ranks), input=tmp_path / "cases.npz", out=tmp_path, device=device)
    for rank in range(ranks):
        assert results(tmp_path, rank) == expected


@pytest.mark.parametrize(("shape", "other", "device"), [((24, 8), 0, "cpu"), ((8, 24), 1, "sim")])
def test_muon_equals_pytorchs(tmp_path, shape, other, device):
    import torch

    torch.manual_seed(0)
    weight, gradients = torch.randn(shape), torch.randn(5, *shape)
    torch.save({"weight": weight, "gradients": gradients}, tmp_path / "in.pt")
    drive("muon", input=tmp_path / "in.pt", output=tmp_path / "out.npy", other=other, device=device)
    options = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"} if other else {}
    optimizer = torch.optim.Muon([weight], lr=0.02, **options)
    for weight.grad in gradients:
        optimizer.step()
    assert np.abs(np.load(tmp_path / "out.npy") - weight.numpy()).max() < 1e-6


@pytest.mark.parametrize(
    ("kind", "updates"), [("lbfgs", 2), ("lion", 10), ("several", 30), ("compiled", 30)]
)
def test_three_ranks_update_as_one(tmp_path, kind, updates):
    drive("optimize", out=tmp_path / "one", kind=kind)
    drive(
        "optimize", mpirun(3), out=tmp_path, kind=kind, device="sim:0" if kind == "lion" else "cpu"
    )
    assert_same_run(tmp_path, tmp_path / "one", [0, 1, 2], 1e-10)
    assert results(tmp_path)["updates"] == results(tmp_path)["history"][-1][2] == updates


def test_a_rule_that_draws_is_refused_on_several_ranks(tmp_path):
    drive("optimize", out=tmp_path / "one", kind="noisy")
    refused = drive("optimize", mpirun(2), out=tmp_path, kind="noisy", status="failure")
    assert "draws random numbers" in refused.stderr + refused.stdout


def test_a_stream_that_ends_early_hangs_nobody_and_resumes(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    whole = tmp_path / "whole"
    drive("streams", mpirun(2), out=whole, device="sim")
    assert results(whole)["updates"] == 18  # rank 1's 70 samples, in batches of 4
    assert results(whole)["stopped_by"] == "the end of the stream"
    history = results(whole)["history"]
    assert [value for name, _, _, value in history if name == "last/rank"] == [1] * 4
    for update in (6, 9, 16):
        drive("streams", mpirun(2), out=tmp_path, at=update, device="sim", status="failure")
    drive("streams", mpirun(2), out=tmp_path, device="sim")
    assert weight_bytes(tmp_path) == weight_bytes(whole)
    assert results(tmp_path) == results(tmp_path, 1) == results(whole)

    events = EventAccumulator(str(whole / "tensorboard")).Reload()
    for name in ("update/loss", "update/lr", "update/samples_per_second"):
        assert [event.step for event in events.Scalars(name)] == [3, 6, 9, 12, 15, 18]
    assert "samples_per_second" not in str(history)

    drive("streams", mpirun(2), out=tmp_path / "own", own=1)
    assert results(tmp_path / "own")["updates"] == 18


def last_descendant(process):
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return last_descendant(int(children[-1])) if children else process


def kill_and_resume(folder, command, lines):
    """Kills a run as it prints each of the lines, and compares its end with an unbroken one's."""
    run(*command, "--out", folder / "whole", "--json", folder / "report.json")
    for start in lines:
        words = [*map(str, command), "--out", folder / "broken"]
        with subprocess.Popen(
            ["timeout", "200", *words], stdout=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stdout if line.startswith(start))
            os.kill(last_descendant(process.pid), signal.SIGKILL)
            process.communicate()
        assert not (folder / "broken/weights.safetensors").exists()
    run(*command, "--out", folder / "broken")
    for file in ("weights.safetensors", "metrics.csv"):
        assert (folder / "broken" / file).read_bytes() == (folder / "whole" / file).read_bytes()
    return json.loads((folder / "report.json").read_text())


def test_pinn_resumes_in_either_phase(tmp_path):
    command = [BUILD / "bin/pinn", "--epochs", 35, "--lbfgs-updates", 9, "--save-every", 3]
    report = kill_and_resume(tmp_path, command, ["epoch 20/", "epoch 40/"])
    assert report["error"] < 0.3
    assert report["metrics"]["train/loss"][-1] < report["metrics"]["train/loss"][34] / 2


def test_in_situ_resumes_with_its_solver(tmp_path):
    command = [*mpirun(2), BUILD / "bin/in_situ", "--threads", 1, "--save-every", 7]
    report = kill_and_resume(tmp_path, command, ["epoch 2/"])
    assert report["metrics"]["train/r2"][-1] > 0.95
    assert report["solver_steps"] == (8 * 50 * 4 + 63) * 4  # 63 samples wait in the buffer
