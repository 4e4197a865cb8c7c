"""What release 0.1 promised."""

import json
import re

import pytest
from conftest import BUILD, ROOT, run

FLAGS = (
    "--help --device --epochs --updates --batch-size --lr --seed --threads --precision --capture "
    "--timeout --json --out --save-every"
)
# Each example's own flags, the keys of its JSON besides the common ones, and its metrics.
EXAMPLES = {
    "fashion_mnist": ("--data", "", "train/loss train/accuracy valid/loss valid/accuracy"),
    "linear_regression": ("", "weight bias test_loss", "train/loss"),
    "simple_cnn": ("--samples", "epoch_seconds", "train/loss"),
    "unet": ("--weights --save", "devices", "train/loss"),
    "devices": ("", "devices", ""),
    "text": ("--data --accumulate", "samples", "train/loss"),
    "gan": ("", "distance_before distance_after", "train/loss train/critic_loss"),
    "online": ("", "return_before return_after", "train/loss"),
    "finetune": ("--weights --data --samples", "", "train/loss train/accuracy valid/accuracy"),
}


def test_its_program_passes_and_its_checkpoints_resume(tmp_path):
    done = run(BUILD / "bin/release_0_1", ROOT / "tests/compat/data_0_1", tmp_path)
    assert "release 0.1 holds" in done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_keeps_its_flags_and_json_keys(tmp_path, name):
    flags, keys, metrics = (set(words.split()) for words in EXAMPLES[name])
    program = BUILD / "bin" / name
    assert flags | set(FLAGS.split()) <= set(re.findall(r"--[\w-]+", run(program, "-h").stdout))

    own = {"text": ["--data", ROOT / "LICENSE"]}.get(name, [])
    if name == "finetune":
        own = ["--weights", resnet_weights(tmp_path), "--samples", 8, "--batch-size", 4]
    run(program, *own, "--device", "cpu", "--updates", 1, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert keys | {"device", "seconds", "metrics"} <= report.keys()
    assert metrics <= report["metrics"].keys()
    if name == "devices":
        assert {"name", "memory", "precisions"} <= report["devices"]["cpu"].keys()


def resnet_weights(folder):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("resnet18").state_dict(), folder / "resnet.safetensors")
    return folder / "resnet.safetensors"
