"""load_tensors and save_tensors, on what NumPy, PyTorch and safetensors write and read."""

import io
import zipfile

import numpy as np
import pytest
from conftest import drive

TYPES = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()


def copied(folder, ending=".npz"):
    (folder / "out").mkdir()
    drive("copy_tensors", input=folder / "in", out=folder / "out", ending=ending)
    return folder / "out"


@pytest.fixture
def given(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def arrays():
    random = np.random.default_rng(0)
    for code in TYPES:
        for order in "<>":
            for shape in [(), (0, 3), (5,), (2, 3, 4)]:
                values = random.random(shape) * 100 * (1 + 2j if "c" in code else 1)
                array = np.asarray(values > 50 if code == "b1" else values).astype(order + code)
                yield array
                if len(shape) > 1:
                    yield np.asfortranarray(array)


def assert_same(found, array):
    assert (found.shape, found.dtype) == (array.shape, array.dtype.newbyteorder("="))
    assert (found == array).all()


def test_every_npy_that_numpy_writes(tmp_path, given):
    for i, array in enumerate(arrays()):
        with (given / f"{i}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version=(1 + i % 3, 0))
    out = copied(tmp_path, ".npy")
    for i, array in enumerate(arrays()):
        assert_same(np.load(out / f"{i}.npy.npy"), array)


def test_npz_compressed_or_not(tmp_path, given):
    named = {f"größe/{i}": array for i, array in enumerate(arrays())} | {"zeros": np.zeros(10**6)}
    np.savez(given / "plain.npz", **named)
    np.savez_compressed(given / "packed.npz", **named)
    np.savez(given / "empty.npz")
    out = copied(tmp_path)
    assert list(np.load(out / "empty.npz.npz")) == []
    for name in ("plain", "packed"):
        found = np.load(out / f"{name}.npz.npz")
        assert found.keys() == named.keys()
        for key, array in named.items():
            assert_same(found[key], array)


def test_an_npz_whose_last_record_spells_its_own_signature(tmp_path, given):
    def directory_offset(size):
        np.savez(given / "at.npz", x=np.zeros(size, np.uint8), y=np.arange(3))
        return int.from_bytes((given / "at.npz").read_bytes()[-6:-2], "little")

    wanted = 0x06054B50
    assert directory_offset(wanted - directory_offset(1000) + 1000) == wanted
    np.savez(given / "comment.npz", y=np.arange(3))
    with zipfile.ZipFile(given / "comment.npz", "a") as archive:
        archive.comment = b"PK\5\6" + 30 * b"x"
    out = copied(tmp_path)
    for name in ("at", "comment"):
        assert_same(np.load(out / f"{name}.npz.npz")["y"], np.arange(3))


def test_what_pytorch_and_safetensors_write(tmp_path, given):
    import torch
    from safetensors.torch import save_file

    x, y = torch.arange(6.0).view(2, 3), torch.tensor([1, 2])
    torch.save(x.t(), given / "one.pt")
    torch.save((x, y), given / "pair.pt")
    torch.save({"train": {"x": x}, "note": "text"}, given / "dict.pt")
    save_file({"x": x, "y": y}, given / "a.safetensors")
    out = copied(tmp_path, ".pt")
    for name, expected in {
        "one.pt": {"0": x.t()},
        "pair.pt": {"0": x, "1": y},
        "dict.pt": {"train.x": x},
        "a.safetensors": {"x": x, "y": y},
    }.items():
        torch.testing.assert_close(dict(torch.load(out / f"{name}.pt")), expected)


def test_a_file_that_is_no_tensor_gets_its_cause(tmp_path, given):
    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    np.savez_compressed(archive := io.BytesIO(), x=np.arange(99), names=np.array([{}]))
    with zipfile.ZipFile(other := io.BytesIO(), "w") as file:
        file.writestr("a.csv", "1,2")
    good = npy(np.ones(9))
    cases = {
        "object array": npy(np.array([[1], [2, 3]], dtype=object)),
        "structured": npy(np.zeros(2, "f4,i4")),
        "strings": npy(np.array(["a"])),
        "dates": npy(np.array(["2020"], "datetime64")),
        "type f16": npy(np.ones(1, np.longdouble)),
        "needs 72 bytes, and it holds 71": good[:-1],
        "truncated inside its header": good[:40],
        "several": good + good,
        "version 4": good[:6] + b"\4" + good[7:],
        "impossible": good.replace(b"(9,), }" + b" " * 22, b"(99999999999,99999999999,), }"),
        "empty": b"",
        "not a .npy": b"1.0 2.0\n3.0 4.0\n",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
        '"names" in': archive.getvalue(),
        "truncated or damaged": archive.getvalue()[:-30],
        "no .npy files": other.getvalue(),
    }
    for i, content in enumerate(cases.values()):
        (given / f"{i}.npy").write_bytes(content)
    out = copied(tmp_path)
    for i, cause in enumerate(cases):
        message = (out / f"{i}.npy.failure").read_text()
        assert cause in message
        assert f"{i}.npy" in message


def test_an_epoch_over_4_gb_needs_little_memory(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (2**20, 1024))  # a sparse file
    rows[::1000, 0] = 1
    rows.flush()
    total, kilobytes = drive("mapped_epoch", input=tmp_path / "x.npy").stdout.split()
    (tmp_path / "x.npy").unlink()
    assert float(total) == 1049
    assert 0 < int(kilobytes) < 500_000
