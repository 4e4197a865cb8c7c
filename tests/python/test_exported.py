"""Exported models in C++, against the same models in Python."""

import json
import signal
import sys
import warnings
import zipfile

import pytest
import torch
import torchloop
from architectures import ALL, Architecture
from conftest import (
    BUILD,
    ROOT,
    assert_same_run,
    distance,
    drive,
    mpirun,
    results,
    run,
    weight_bytes,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils import _pytree as pytree

# Batch and length of each update. Every export is made at (3, 6).
SIZES = [(2, 7), (4, 9), (1, 8), (5, 7), (2, 10)]


def write_batches(path, batches):
    save_file(
        {f"{i}/{name}": x for i, batch in enumerate(batches) for name, x in batch.items()}, path
    )
    return path


def named_outputs(output):
    leaves, _ = pytree.tree_flatten_with_path(output)
    key_of = lambda part: str(getattr(part, "key", getattr(part, "idx", None)))  # noqa: E731
    return {".".join(map(key_of, path)) or "0": leaf for path, leaf in leaves if leaf is not None}


def train_in_python(architecture, batches, resting=None):
    """What the driver's train_exported does. Returns the outputs that it keeps."""
    model, kept = architecture.model, {}

    def forward(batch, training):
        model.train(training)
        if resting:
            model.get_submodule(resting).eval()
        with torch.set_grad_enabled(training):
            return named_outputs(model(**batch, **(architecture.fixed or {})))

    def keep(when, outputs):
        kept.update({when + name: output.detach() for name, output in outputs.items()})

    torch.manual_seed(0)
    keep("training/", forward(batches[0], True))
    keep("before/", forward(batches[-1], False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        sum((y - 0.5).square().mean() for y in forward(batch, True).values()).backward()
        optimizer.step()
    keep("after/", forward(batches[-1], False))
    return kept


class Case:
    """An architecture with its archive and five batches, in a folder."""

    def __init__(self, folder, make, sizes=SIZES):
        torch.manual_seed(1)
        self.folder, self.architecture = folder, make()
        self.architecture.export(folder / "model.pt2")
        self.batches = [self.architecture.inputs(*size) for size in sizes]
        write_batches(folder / "batches.safetensors", self.batches)

    def train(self, name="out", **arguments):
        out = self.folder / name
        out.mkdir(exist_ok=True)
        files = {"model": self.folder / "model.pt2", "input": self.folder / "batches.safetensors"}
        self.errors = drive("train_exported", out=out, **files | arguments).stderr
        return out

    def assert_as_in_python(self, out, resting=None):
        model = self.architecture.model
        start = [weight.clone() for weight in model.parameters()]
        expected = train_in_python(self.architecture, self.batches, resting)
        close = {"atol": 1e-5, "rtol": 1e-5}
        torch.testing.assert_close(torch.load(out / "outputs.pt"), expected, **close)
        torch.testing.assert_close(
            torch.load(out / "weights.pt"), dict(model.state_dict()), **close
        )
        moved = [(a - b).abs().max() for a, b in zip(start, model.parameters(), strict=True)]
        assert max(moved) > 1e-3
        model.load_state_dict(torch.load(out / "weights.pt"))


@pytest.fixture(autouse=True)
def quiet_and_on_one_thread():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


@pytest.mark.parametrize("name", [name for name in ALL if name != "efficientnet"])
def test_an_architecture_trains_as_in_python(tmp_path, name):
    case = Case(tmp_path, ALL[name])
    case.assert_as_in_python(case.train(outputs=1))
    assert "Exported" not in case.errors
    case.train("compiled", outputs=1, compile=1)
    assert ("runs as usual" in case.errors) == (name == "blocks"), case.errors
    torch.testing.assert_close(
        *(torch.load(tmp_path / out / "weights.pt") for out in ("compiled", "out"))
    )


def test_timms_efficientnet_trains_as_in_python(tmp_path):
    case = Case(tmp_path, ALL["efficientnet"])
    case.assert_as_in_python(case.train(outputs=1))


class Convolutional(nn.Module):
    def __init__(self, norm=True, dropout=0.2, depth=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4) if norm else nn.Identity())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(4 * 6 * 6, 2))
        self.body[0].bias.requires_grad_(False)
        self.depth = depth

    def forward(self, x):
        h = self.body[1](self.body(x)).tanh()
        if self.training and self.depth:
            h = h * torch.empty(x.shape[0], 1, 1, 1).bernoulli_(1 - self.depth)
        return self.head(h.contiguous().view(x.shape[0], -1) + torch.arange(144) / 999)


def convolutional(**options):
    inputs = lambda batch, _: {"x": torch.randn(batch, 3, 8, 8)}  # noqa: E731
    return lambda: Architecture(Convolutional(**options), inputs, {"x": (0,)})


def test_a_submodule_follows_its_own_mode_and_any_layout(tmp_path):
    case = Case(tmp_path, convolutional())
    case.assert_as_in_python(case.train(outputs=1, resting="body", channels_last=1), "body")
    assert load_file(tmp_path / "out/0.safetensors")["body.1.num_batches_tracked"] == 0


def test_modes_that_differ_by_more_than_dropout(tmp_path):
    case = Case(tmp_path, convolutional(depth=0.3))
    case.assert_as_in_python(case.train(outputs=1))


def test_plain_archives_train_only_unchecked_or_in_pairs(tmp_path):
    case = Case(tmp_path, convolutional(depth=0.3))
    first, second, third = (tmp_path / f"{name}.pt2" for name in ("train", "eval", "decomposed"))
    case.architecture.export_plainly(second, training=False)
    torch.export.save(case.architecture.export_plainly(first).run_decompositions(), third)
    case.train("unchecked", model=first, unchecked=1)
    for cause, arguments in {
        "cannot be trained": {"model": second},
        "draws random numbers or changes a buffer": {"model": first, "outputs": 1},
        "was exported in eval mode": {"model": second, "evaluation": second},
        "or a norm in training mode": {"model": first, "evaluation": first},
        "run_decompositions": {"model": third, "evaluation": second},
    }.items():
        case.train("refused", status=1, **arguments)
        assert cause in case.errors
        assert "torchloop.export" in case.errors
    case.assert_as_in_python(case.train(outputs=1, model=first, evaluation=second))


def evaluated(folder, archive, x, **arguments):
    file = write_batches(folder / "x.safetensors", [{"x": x}])
    drive("run_exported", model=archive, input=file, out=folder / "y.pt", **arguments)
    return torch.load(folder / "y.pt")["0"]


def test_by_itself_a_model_evaluates_and_a_plain_one_runs_as_it_was_written(tmp_path):
    case, x = Case(tmp_path, convolutional()), torch.randn(2, 3, 8, 8)
    case.architecture.export_plainly(tmp_path / "plain.pt2", training=False)
    expected = case.architecture.model.eval()(x)
    torch.testing.assert_close(evaluated(tmp_path, tmp_path / "model.pt2", x), expected)
    for as_teacher in (0, 1):
        found = evaluated(tmp_path, tmp_path / "plain.pt2", x, in_runtime=as_teacher)
        torch.testing.assert_close(found, expected)


def test_a_run_on_a_plain_archive_resumes_on_the_checked_one(tmp_path):
    case = Case(tmp_path, convolutional(), [(4, 0)] * 6)
    case.architecture.export_plainly(tmp_path / "plain.pt2")
    plain = {"model": tmp_path / "plain.pt2", "unchecked": 1, "save_frozen": 0}
    whole = case.train("whole", **plain)
    case.train(kill_at=5, status=-signal.SIGKILL, **plain)
    assert weight_bytes(case.train(save_frozen=0, kill_at=1)) == weight_bytes(whole)


def test_a_submodules_mode_that_the_graph_cannot_follow_is_refused(tmp_path):
    inputs = lambda batch, _: {"input": torch.randn(batch, 3, 8, 8)}  # noqa: E731
    nested = lambda: Architecture(nn.Sequential(Convolutional(depth=0.3)), inputs, {"input": (0,)})  # noqa: E731
    case = Case(tmp_path, nested)
    case.train("refused", resting="0", status=1)
    assert case.errors.count("0 is in eval mode, but its graph") == 1
    case.assert_as_in_python(case.train(outputs=1, resting="0.head"), "0.head")


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class OnFrozenTable(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4).requires_grad_(False), nn.Linear(4, 2)
        self.between = between

    def forward(self, ids):
        if self.between is not None:
            return self.head(self.between(self.table(ids)))
        with torch.set_grad_enabled(self.table.weight.requires_grad):
            rows = self.table(ids)
        return self.head(rows)


@pytest.mark.parametrize("between", [torch.tanh, Reversed.apply, None])
def test_a_weight_that_was_frozen_at_the_export_trains_as_in_python_or_not_at_all(
    tmp_path, between
):
    inputs = lambda batch, _: {"ids": torch.randint(5, (batch,))}  # noqa: E731
    case = Case(tmp_path, lambda: Architecture(OnFrozenTable(between), inputs, {"ids": (0,)}))
    assert not case.architecture.model.table.weight.requires_grad
    if between is torch.tanh:
        case.architecture.model.requires_grad_()
        case.assert_as_in_python(case.train(outputs=1, unfreeze=1))
    else:
        case.train("refused", unfreeze=1, status=1)
        assert "table.weight was frozen at the export" in case.errors
        case.assert_as_in_python(case.train(outputs=1))


class OnOneMix(OnFrozenTable):
    """Its branch is taken neither as it is exported, nor with all parameters training."""

    def forward(self, ids):
        is_mixed = self.table.weight.requires_grad and not self.head.bias.requires_grad
        return self.head(self.table(ids)) * (2 if is_mixed else 1)


def test_a_weight_whose_flag_the_model_reads_must_keep_it(tmp_path):
    inputs = lambda batch, _: {"ids": torch.randint(5, (batch,))}  # noqa: E731
    case = Case(tmp_path, lambda: Architecture(OnOneMix(None), inputs, {"ids": (0,)}))
    case.train("refused", unfreeze=1, status=1)
    assert "table.weight was frozen at the export" in case.errors
    case.assert_as_in_python(case.train(outputs=1))


def test_a_frozen_norm_stays_so(tmp_path):
    case = Case(tmp_path, convolutional())
    case.architecture.model.body[1].eval()
    case.architecture.export(tmp_path / "model.pt2")
    case.train("woken", waking="body.1", status=1)
    assert case.errors.count("body.1 is in training mode, but its graph") == 1
    case.assert_as_in_python(case.train(outputs=1, waking="body"), resting="body.1")


class Stateful(nn.Module):
    """A buffer that is read and then assigned, and one that is not persistent."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("level", torch.ones(4))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        y = self.layer(x) * self.level + self.calls / 10
        if self.training:
            self.level = 0.9 * self.level + 0.1 * y.detach().mean(0)
            self.calls += 1
        return y


def rows_of_four(model):
    return lambda: Architecture(model(), lambda b, _: {"x": torch.randn(b, 4)}, {"x": (0,)})


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Stateful()

    def forward(self, x):
        return self.inner(self.inner(x))


@pytest.mark.parametrize("model", [Stateful, Nested])
def test_buffers_change_as_in_python_and_checkpoints_have_them_all(tmp_path, model):
    case = Case(tmp_path, rows_of_four(model))
    case.assert_as_in_python(case.train(outputs=1))
    whole = case.train("whole")
    case.train("killed", kill_at=3, status=-signal.SIGKILL)
    assert weight_bytes(case.train("killed")) == weight_bytes(whole)


class Baked(nn.Module):
    """The export writes the scores' type and the input's layout into the graph."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def forward(self, x):
        scores = self.layer(x.contiguous().as_strided((x.shape[0], 3, 2), (4, 1, 1)))
        hidden = torch.ones(3, 3, dtype=torch.bool).triu(1)
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)


def test_a_mask_follows_autocast_and_strides_the_input(tmp_path):
    model, x = Case(tmp_path, rows_of_four(Baked)).architecture.model, torch.randn(5, 4)
    found = evaluated(tmp_path, tmp_path / "model.pt2", x, by_columns=1)
    torch.testing.assert_close(found, model(x))
    with torch.autocast("cpu"):
        expected = model(x).float()
    found = evaluated(tmp_path, tmp_path / "model.pt2", x, in_runtime=1, bf16=1)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_a_plain_archive_keeps_to_a_size_that_went_through_a_float(tmp_path, strict):
    class Halves(nn.Module):
        def forward(self, x):
            return x if x.shape[0] * 0.5 < 2.2 else -x

    shapes = [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(Halves(), (torch.ones(3),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    file = write_batches(tmp_path / "x.safetensors", [{"x": torch.ones(n)} for n in (4, 5)])
    failures = json.loads(drive("try_exported", model=tmp_path / "model.pt2", input=file).stdout)
    assert failures["0"] == ""
    assert '"x" has shape [5]' in failures["1"]


def test_a_size_that_may_not_be_one_is_refused_there(tmp_path):
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean() if x.shape[0] > 1 else x

    shapes = [{0: torch.export.Dim("batch", min=2)}]
    torchloop.export(Centred(), torch.rand(3), tmp_path / "model.pt2", dynamic_shapes=shapes)
    file = write_batches(tmp_path / "x.safetensors", [{"x": torch.ones(n)} for n in (2, 1)])
    failures = json.loads(drive("try_exported", model=tmp_path / "model.pt2", input=file).stdout)
    assert failures["0"] == ""
    assert "must be at least 2" in failures["1"]


@pytest.mark.parametrize(
    ("how", "training", "failure"),
    [
        ("trace", True, "traced in training mode"),
        ("trace", False, None),
        ("script", True, None),
    ],
)
def test_a_traced_module_is_refused_in_another_mode(tmp_path, how, training, failure):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)).train(training)
    data = {"x": torch.randn(20, 3), "y": torch.randn(20, 1)}
    module = torch.jit.trace(model, data["x"]) if how == "trace" else torch.jit.script(model)
    module.save(tmp_path / "script.pt")
    files = {name: tmp_path / f"{name}.safetensors" for name in ("input", "output", "save")}
    save_file(data, files["input"])
    errors = drive(
        "script", script=tmp_path / "script.pt", status=int(bool(failure)), **files
    ).stderr
    assert errors.count(failure or "traced") == (1 if failure else 0)


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_it_trains_on_an_accelerator_and_under_bf16(tmp_path, name):
    def without_dropout():
        architecture = ALL[name]()
        for module in architecture.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return architecture

    case = Case(tmp_path, without_dropout, [(4, 7)] * 8)
    expected = case.train()
    assert_same_run(case.train("simulated", device="sim"), expected, [0], 1e-4)
    captured = case.train("captured", device="sim", capture=1)
    assert_same_run(captured, expected, [0], 1e-4)
    assert results(captured)["replays"] > 0
    for device in ("cpu", "sim"):
        rough = case.train(f"bf16-{device}", device=device, bf16=1)
        assert results(rough)["history"][0][3] == pytest.approx(
            results(expected)["history"][0][3], rel=0.05
        )
        assert distance(rough / "0.safetensors", expected / "0.safetensors") > 1e-6


def test_two_ranks_train_as_one(tmp_path):
    case = Case(tmp_path, convolutional(norm=False, dropout=0), [(4, 0), (5, 0), (1, 0), (6, 0)])
    one = case.train()
    assert_same_run(case.train("two", launcher=mpirun(2)), one, [0, 1], 1e-6)
    assert_same_run(case.train("compiled", launcher=mpirun(2), compile=1), one, [0, 1], 1e-6)


@pytest.mark.parametrize(
    ("device", "ranks", "compiled"), [("cpu", 1, 0), ("sim", 1, 0), ("cpu", 2, 0), ("cpu", 2, 1)]
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, device, ranks, compiled):
    case = Case(tmp_path, convolutional(), [(4, 0)] * 6)
    options = {"device": device, "compile": compiled, "launcher": mpirun(2) if ranks > 1 else ()}
    status = "failure" if ranks > 1 else -signal.SIGKILL
    whole = case.train("whole", **options)
    case.train(kill_at=5, status=status, save_frozen=0, **options)
    assert "omitted/net/body.0.bias" in load_file(max((tmp_path / "out/run").glob("check*")))
    resumed = case.train(save_frozen=0, kill_at=1, **options)
    assert weight_bytes(resumed, ranks - 1) == weight_bytes(whole)
    assert results(resumed)["history"] == results(whole)["history"]


@pytest.mark.parametrize("version", ["2.10", "2.14"])
def test_an_archive_of_an_earlier_pytorch_trains(tmp_path, version):
    """Both were written by `ALL["blocks"]().export_plainly(path)` after `torch.manual_seed(1)`."""
    case = Case(tmp_path, ALL["blocks"])
    archive = ROOT / f"tests/data/exported-{version}.pt2"
    case.assert_as_in_python(case.train(outputs=1, model=archive, unchecked=1))


@pytest.mark.parametrize("version", ["2.10", "2.14"])
def test_a_checked_archive_of_an_earlier_pytorch_trains(tmp_path, version):
    """Both were written by `ALL["blocks"]().export(path)` after `torch.manual_seed(1)`."""
    case = Case(tmp_path, ALL["blocks"])
    case.assert_as_in_python(
        case.train(outputs=1, model=ROOT / f"tests/data/checked-{version}.pt2")
    )


def test_inputs_that_it_was_not_exported_for_are_refused(tmp_path):
    class Pair(nn.Module):
        def forward(self, x, mask):
            return x * mask[..., None] if x.shape[0] % 2 else x

    inputs = lambda b, n: {"x": torch.ones(b, n, 2), "mask": torch.ones(b, n)}  # noqa: E731
    Architecture(Pair(), inputs, {"x": (0,), "mask": (0,)}).export_plainly(tmp_path / "model.pt2")
    good = inputs(5, 6)
    cases = [
        (good | {"labels": torch.ones(1)}, []),
        (inputs(1, 6), []),
        (
            inputs(5, 7),
            ['"x" has shape [5, 7, 2]', "exported for [*, 6, 2]", 'dynamic_shapes={"x": {1:'],
        ),
        (good | {"mask": torch.ones(3, 6)}, ['"mask"', 'must be 5, like dimension 0 of "x"']),
        (good | {"x": torch.ones(5, 6)}, ['"x"', "3 dimensions"]),
        (good | {"mask": torch.ones(5, 6).long()}, ['"mask" is Long', "exported for Float"]),
        ({"x": good["x"]}, ['"mask" is missing']),
        (inputs(4, 6), ['"x"', "holds only where"]),
    ]
    batches = [{name: x.clone() for name, x in batch.items()} for batch, _ in cases]
    file = write_batches(tmp_path / "batches.safetensors", batches)
    failures = json.loads(drive("try_exported", model=tmp_path / "model.pt2", input=file).stdout)
    for number, (_, parts) in enumerate(cases):
        assert bool(failures[str(number)]) == bool(parts), failures[str(number)]
        for part in parts:
            assert part in failures[str(number)]
    assert "takes 2 inputs (x, mask), got 0" in failures["count"]
    assert "before the export" in failures["dtype"]


def test_an_archive_that_cannot_run_is_refused_by_name(tmp_path):
    good, folder = tmp_path / "model.pt2", tmp_path / "models"
    folder.mkdir()
    convolutional()().export_plainly(good)

    def edit(name, record, change, compression=zipfile.ZIP_STORED):
        with (
            zipfile.ZipFile(good) as old,
            zipfile.ZipFile(folder / f"{name}.pt2", "w", compression) as new,
        ):
            for member in old.namelist():
                content = old.read(member)
                content = change(content) if member.endswith(record) else content
                if content is not None:
                    new.writestr(member, content)

    def replace(name, old, new, record="models/model.json"):
        edit(name, record, lambda text: text.replace(old.encode(), new.encode()))

    edit("zipped_again", "", lambda content: content, zipfile.ZIP_DEFLATED)
    replace("unknown", "aten.tanh.default", "aten.tanhh.default")
    replace("custom", "aten.tanh.default", "mine.fused.default")
    replace("files", "aten.tanh.default", "aten.from_file.default")
    replace("python", "torch.ops.aten.tanh.default", "os.system")
    replace("newer", '"major": 8', '"major": 9')
    replace("pickled", '"use_pickle": false', '"use_pickle": true', "weights_config.json")
    edit("cut_graph", "models/model.json", lambda text: text[:-99])
    edit("short_weight", "weight_0", lambda content: content[:-4])
    edit("no_weight", "weight_0", lambda _: None)
    whole = good.read_bytes()
    middle = whole.index(b"graph_module")
    (folder / "flipped.pt2").write_bytes(whole[:middle] + b"G" + whole[middle + 1 :])
    (folder / "cut.pt2").write_bytes(whole[: len(whole) // 2])
    (folder / "empty.pt2").write_bytes(b"")
    torch.save(Convolutional().state_dict(), folder / "state.pt2")
    torch.jit.script(nn.Linear(1, 1)).save(folder / "script.pt2")

    failures = json.loads(drive("try_exported", models=folder).stdout)
    assert failures.pop("zipped_again") == ""
    causes = {
        "unknown": "unknown operator aten::tanhh",
        "custom": "mine::fused.default. Link the library",
        "files": "aten::from_file, which touches files",
        "python": "unknown operator os.system",
        "newer": "schema has version 9",
        "pickled": "unpickles nothing",
        "cut_graph": "damaged",
        "short_weight": "reaches past its record",
        "no_weight": "weight_0 is missing",
        "flipped": "checksum",
        "cut": "damaged",
        "empty": "empty",
        "state": "load_weights",
        "script": "TorchScript",
    }
    assert failures.keys() == causes.keys()
    for name, cause in causes.items():
        assert f"{name}.pt2" in failures[name]
        assert cause in failures[name]


def test_from_python_tunes_an_adapter_that_peft_loads(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    example, report = ROOT / "examples/from_python", tmp_path / "report.json"
    run(sys.executable, example / "export.py", ROOT / "LICENSE", tmp_path, "--length", 32)
    flags = ["--model", tmp_path, "--out", tmp_path / "run", "--json", report, "--updates", 12]
    run(BUILD / "bin/from_python", *flags)
    found = json.loads(report.read_text())
    loss = found["metrics"]["valid/loss"][-1]
    assert loss < found["loss_before"] - 0.02
    in_python = run(sys.executable, example / "evaluate.py", tmp_path).stdout
    assert float(in_python) == pytest.approx(loss, abs=1e-4)
    assert (tmp_path / "run/model.pt2").exists()
    assert 0 < max(file.stat().st_size for file in (tmp_path / "run").glob("*.safetensors")) < 3e6


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("gpt2", "transformer.h.*"), ("resnet", "*.encoder.stages.*"), ("blocks", "*")],
)
def test_recomputed_submodules_train_to_the_same_bits(tmp_path, name, pattern):
    case = Case(tmp_path, ALL[name])
    kept, recomputed = case.train("kept", device="sim"), case.train(device="sim", recompute=pattern)
    assert "keeps its activations" not in case.errors
    assert weight_bytes(recomputed) == weight_bytes(kept)
    if name == "gpt2":
        assert results(recomputed)["peak_bytes"] < results(kept)["peak_bytes"]
        case.train("wrong", recompute="transformer.layers.*", status="failure")
        assert 'no submodule "transformer.layers.*"' in case.errors


def test_an_exported_resnet_has_the_whole_groups_statistics(tmp_path):
    case = Case(tmp_path, ALL["resnet"])
    alone = case.train("alone")
    shared = case.train(launcher=mpirun(3), sync=1, recompute="*.encoder.stages.*")
    assert distance(shared / "2.safetensors", alone / "0.safetensors") < 1e-5
