import json
import os
import zipfile

import pytest
import torch
from conftest import BUILD, drive, run
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

FORMATS = ["safetensors", "pt"]


def save(tensors, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def load(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)


def nested():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten())

        def forward(self, x):
            return self.layers(x)

    model = nn.Sequential(Inner(), nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 16))
    model[3].weight = model[1].weight
    model(torch.randn(8, 2, 4, 4))
    return model.eval()


def forward(folder, model, weights, inputs, saved="saved.safetensors", status=0):
    save_file(inputs, folder / "input.safetensors")
    files = {name: folder / f"{name}.safetensors" for name in ("input", "output")}
    done = drive(
        "forward", model=model, weights=weights, save=folder / saved, status=status, **files
    )
    return done.stderr if status else load_file(files["output"])["output"]


@pytest.mark.parametrize(("source", "target"), [FORMATS, FORMATS[::-1]])
def test_a_model_goes_there_and_back(tmp_path, source, target):
    model, x = nested(), torch.randn(3, 2, 4, 4)
    weights = tmp_path / f"model.{source}"
    if source == "pt":
        torch.save(model.to(memory_format=torch.channels_last).state_dict(), weights)
    else:
        save_model(model, weights)
    output = forward(tmp_path, "nested", weights, {"x": x}, f"saved.{target}")
    torch.testing.assert_close(output, model(x))

    back = nested()
    if target == "pt":
        back.load_state_dict(load(tmp_path / "saved.pt"), strict=True)
    else:
        load_model(back, tmp_path / "saved.safetensors", strict=True)
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_every_dtype_keeps_its_bytes(tmp_path, source, target):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
    tensors = {name: torch.arange(15).view(3, 5).to(getattr(torch, name)) for name in names.split()}
    tensors |= {
        "scalar": torch.tensor(float("inf")),
        "empty": torch.zeros(0, 3),
        'é "x"': torch.ones(1),
    }
    save(tensors, tmp_path / f"from.{source}")
    drive("convert", **{"from": tmp_path / f"from.{source}", "to": tmp_path / f"to.{target}"})
    back = load(tmp_path / f"to.{target}")
    assert back.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (back[name].dtype, back[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(
            back[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)
        )


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_and_parameters_in_a_pt_file(tmp_path, protocol):
    base = torch.randn(6, 4)
    tensors = {
        "turned": base.t(),
        "part": base[2:, 1],
        "wide": base[0].expand(9, 4),
        "p": nn.Parameter(base),
    }
    torch.save(
        tensors | {"epoch": 3, "note": "text"}, tmp_path / "from.pth", pickle_protocol=protocol
    )
    drive("convert", **{"from": tmp_path / "from.pth", "to": tmp_path / "to.safetensors"})
    torch.testing.assert_close(load_file(tmp_path / "to.safetensors"), tensors, rtol=0, atol=0)


def test_shards_in_another_float_type(tmp_path):
    model, x = nested().bfloat16(), torch.randn(3, 2, 4, 4)
    shard_of = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(model.state_dict())}
    for shard in set(shard_of.values()):
        part = {
            key: value.clone()
            for key, value in model.state_dict().items()
            if shard_of[key] == shard
        }
        save_file(part, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}), encoding="utf-8-sig")
    torch.testing.assert_close(forward(tmp_path, "nested", index, {"x": x}), model.float()(x))


def test_other_pt_files_get_advice_and_run_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, state = tmp_path / "model.pt", nested().state_dict()
    for write, advice in [
        (lambda: torch.save(nn.Linear(2, 2), path), "model.state_dict()"),
        (
            lambda: torch.save(state, path, _use_new_zipfile_serialization=False),
            "before PyTorch 1.6",
        ),
        (lambda: torch.jit.script(nn.Linear(2, 2)).save(path), "TorchScript"),
        (lambda: torch.save({"state_dict": state, "epoch": 1}, path), 'start with "state_dict."'),
        (lambda: torch.save({"a": torch.eye(2).to_sparse()}, path), "not a dense tensor"),
        (lambda: torch.save({"a": Payload()}, path), "missing"),
        (lambda: zipfile.ZipFile(path, "w").close(), "damaged"),
    ]:
        write()
        assert advice in forward(tmp_path, "nested", path, {"x": torch.ones(1)}, status=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", FORMATS)
def test_loading_needs_one_tensor_of_memory(tmp_path, suffix):
    save({str(i): torch.zeros(10_000_000) for i in range(8)}, tmp_path / f"large.{suffix}")
    kilobytes = int(drive("measure_load", weights=tmp_path / f"large.{suffix}").stdout)
    assert kilobytes < 40_000 * 1.25


def test_a_torchscript_model_trains_as_in_python(tmp_path):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
    torch.jit.script(model).save(tmp_path / "script.pt")
    x, y = torch.randn(20, 3), torch.randn(20, 1)
    files = {name: tmp_path / f"{name}.safetensors" for name in ("input", "output", "save")}
    save_file({"x": x, "y": y}, files["input"])
    drive("script", script=tmp_path / "script.pt", **files)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(files["save"]), dict(model.state_dict()))
    torch.testing.assert_close(load_file(files["output"])["output"], model.eval()(x))


def test_the_unet_is_diffusers_own(tmp_path):
    from diffusers import UNet2DModel

    model = UNet2DModel(
        sample_size=32,
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D"),
    )
    model.save_pretrained(tmp_path)
    weights = tmp_path / "diffusion_pytorch_model.safetensors"
    x, t = torch.randn(2, 3, 32, 32), torch.tensor([7, 950])
    output = forward(tmp_path, "unet", weights, {"x": x, "t": t})
    assert (output - model(x, t).sample).abs().max() < 1e-4

    run(
        BUILD / "bin/unet",
        "--epochs",
        1,
        "--weights",
        weights,
        "--save",
        tmp_path / "trained.safetensors",
    )
    trained = load_file(tmp_path / "trained.safetensors")
    assert (len(trained), sum(tensor.numel() for tensor in trained.values())) == (144, 677_539)
    assert 0 < (trained["conv_in.weight"] - model.conv_in.weight).abs().max() < 1.01e-3
    model.load_state_dict(trained, strict=True)


def test_the_resnet_gives_timms_logits_and_fine_tunes(tmp_path):
    import timm
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    model = timm.create_model("resnet18").eval()
    model.load_state_dict(load_file(weights))
    x = torch.randn(2, 3, 224, 224)
    assert (forward(tmp_path, "resnet", weights, {"x": x}) - model(x)).abs().max() < 1e-3

    report = tmp_path / "report.json"
    run(
        BUILD / "bin/finetune",
        "--weights",
        weights,
        "--samples",
        1200,
        "--epochs",
        1,
        "--json",
        report,
    )
    metrics = json.loads(report.read_text())["metrics"]
    assert len(metrics["train/loss"]) == 1
    assert metrics["valid/accuracy"][0] > 0.5
