"""Weight files as people really save them: each loads to the same values, or says what it is."""

import argparse
import collections
import json
import pickle
import struct

import numpy as np
import pytest
import torch
from conftest import drive
from safetensors.torch import load_file, save_file
from torch import nn

WEIGHTS = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor([7, 8])}


class Subclass(dict):
    pass


class OrderedSubclass(collections.OrderedDict):
    pass


def with_attribute(tensor):
    tensor = tensor.clone()
    tensor.origin = {"epoch": 3}
    return tensor


def cyclic_settings():
    settings = Subclass(mean=torch.ones(3))
    settings["inner"] = Subclass(parent=settings, again=settings)
    return settings


def load(folder, path, status=0):
    """Loads into the shapes of WEIGHTS. It skips "skipped", and takes "model." off the keys."""
    files = {name: folder / f"{name}.safetensors" for name in ("like", "to")}
    save_file(WEIGHTS, files["like"])
    done = drive("load_like", status=status, **{"from": path}, **files)
    if status == 0:
        torch.testing.assert_close(load_file(files["to"]), WEIGHTS, rtol=0, atol=0)
    return done.stderr


CONTENTS = {
    "numpy": WEIGHTS
    | {"rng": np.arange(9), "frozen": np.frombuffer(b"abcd", np.uint8), "best": np.float32(1)},
    "plain_values": WEIGHTS
    | {
        "raw": bytearray(3),
        "big": 1 << 3000,
        "set": {1},
        "args": argparse.Namespace(x=torch.ones(1)),
    },
    "defaultdict": collections.defaultdict(list, WEIGHTS),
    "subclass": Subclass(WEIGHTS),
    "inner_subclass": {"model": OrderedSubclass(WEIGHTS), "epoch": 1},
    "user_dict": collections.UserDict(WEIGHTS),
    "buffers": {key: nn.Buffer(value.clone()) for key, value in WEIGHTS.items()},
    "attributes": {"a": nn.Parameter(WEIGHTS["a"]), "b": with_attribute(WEIGHTS["b"])},
    "other_objects": WEIGHTS
    | {
        "losses": collections.defaultdict(list, last=torch.ones(1)),
        "criterion": nn.MSELoss(),
        "settings": cyclic_settings(),
    },
    "unreadable_but_skipped": WEIGHTS
    | {
        "skipped_sparse": torch.eye(2).to_sparse(),
        "skipped_dtype": torch.zeros(2, dtype=torch.float8_e4m3fnuz),
        "skipped_meta": torch.zeros(2, device="meta"),
        "skipped_view": torch.ones(2, dtype=torch.complex64).conj(),
    },
}


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("kind", CONTENTS)
def test_a_pt_file_loads(tmp_path, kind, protocol):
    torch.save(CONTENTS[kind], tmp_path / "model.pt", pickle_protocol=protocol)
    load(tmp_path, tmp_path / "model.pt")


def test_a_dict_from_pickle_save_loads(tmp_path):
    save_file(WEIGHTS, tmp_path / "source.safetensors")
    drive("pickle_dict", **{"from": tmp_path / "source.safetensors", "to": tmp_path / "model.pt"})
    load(tmp_path, tmp_path / "model.pt")


def test_only_a_wanted_key_needs_a_known_dtype(tmp_path):
    path, odd = tmp_path / "model.safetensors", torch.zeros(4, dtype=torch.float8_e8m0fnu)
    save_file(WEIGHTS | {"skipped": odd}, path)
    load(tmp_path, path)
    save_file(WEIGHTS | {"b": odd}, path)
    assert '"b" has the unknown dtype F8_E8M0' in load(tmp_path, path, status=1)


def test_an_index_of_bin_shards_loads_without_the_shards_that_are_skipped(tmp_path):
    shards = {key: f"pytorch_model-{key}.bin" for key in [*WEIGHTS, "skipped"]}
    for key, value in WEIGHTS.items():
        torch.save({key: value}, tmp_path / shards[key])
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 40}, "weight_map": shards}))
    load(tmp_path, index)
    (tmp_path / shards["b"]).write_text("version https://git-lfs.github.com/spec/v1\nsize 16\n")
    assert "pytorch_model-b.bin: it is a Git LFS pointer" in load(tmp_path, index, status=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": nn.Linear(2, 2), "epoch": 1}, "save that module's state_dict()"),
        (WEIGHTS | {"a": WEIGHTS["a"].to_sparse()}, '"a" is not a dense tensor'),
        (Subclass(WEIGHTS | {"c": torch.ones(1)}), "unexpected: c"),
        ({"model": Subclass(WEIGHTS | {"c": torch.ones(1)})}, "unexpected: c"),
        ({"net": Subclass(WEIGHTS)}, 'start with "net."'),
    ],
)
def test_a_pt_file_that_does_not_fit_says_why(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    assert message in load(tmp_path, tmp_path / "model.pt", status=1)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("shape.safetensors", '{"a":{"dtype":"F32","shape":[', "0]}}"),
        ("other.safetensors", '{"a":{"other":[', "0]}}"),
        ("index.json", '{"metadata":[', "0]}"),
    ],
)
def test_refusing_a_huge_header_takes_little_more_than_its_size(tmp_path, name, start, end):
    text = (start + "0," * (49_000_000 if name.startswith("shape") else 5_000_000) + end).encode()
    (tmp_path / name).write_bytes(
        text if name.endswith("json") else struct.pack("<Q", len(text)) + text
    )
    kilobytes = int(drive("measure_load", weights=tmp_path / name, status=1).stdout)
    assert kilobytes < len(text) / 1000 * 1.1 + 5000
