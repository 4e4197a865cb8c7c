"""Random programs of several fits, broken at random hooks, end as their unbroken runs do.

TORCHLOOP_PROGRAMS sets how many; tests/driver/programs.cpp makes them from their seeds.
"""

import os
import shutil

import pytest
from conftest import drive
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

COUNT = int(os.environ.get("TORCHLOOP_PROGRAMS", "200"))
AT_ONCE = 50


def checksum(values):
    """What a checkpoint holds of a weight that it leaves out."""
    kind = {"float32": "Float", "int64": "Long"}[values.dtype.name]
    return crc32c(f"{kind}{list(values.shape)}".encode() + values.tobytes())


def outcome(folder):
    """The weights after each fit, each fit's history, the logs and the best checkpoints."""
    found = {
        path.name: path.read_bytes()
        for pattern in ("weights-*", "results.json", "log-*.csv")
        for path in folder.glob(pattern)
    }
    for board in folder.glob("board-*"):
        reader = EventAccumulator(str(board)).Reload()
        for name in set(reader.Tags()["scalars"]) - {"update/samples_per_second"}:
            if points := [(event.step, event.value) for event in reader.Scalars(name)]:
                found[f"{board.name}/{name}"] = points
    for best in folder.glob("checkpoints-*/best.safetensors"):
        found[best.parent.name] = {
            key.partition("/")[2]: checksum(values) if key.startswith("model/") else values.item()
            for key, values in load_file(best).items()
            if key.startswith(("model/", "omitted/"))
        }
    return found


@pytest.mark.parametrize(("first", "count"), [(i, AT_ONCE) for i in range(0, COUNT, AT_ONCE)])
def test_a_broken_program_ends_as_the_unbroken_one(tmp_path, first, count):
    printed = drive("programs", out=tmp_path, first=first, count=count).stdout
    assert int(printed.split()[0]) >= count
    differences = {}
    for seed in range(first, first + count):
        whole, broken = (outcome(tmp_path / str(seed) / run) for run in ("whole", "broken"))
        assert "results.json" in whole
        if whole != broken:
            differences[seed] = [key for key in whole | broken if whole.get(key) != broken.get(key)]
    assert differences == {}
    shutil.rmtree(tmp_path)
