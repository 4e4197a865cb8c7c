"""Checkpoints on file systems that lack locks or syncs, or that fail a read."""

import errno
import os
import shutil
import subprocess
import time

import pytest
from conftest import BUILD, drive, weight_bytes

PRELOAD = {"LD_PRELOAD": str(BUILD / "bin/libfaulty_file_system.so")}


def train(folder, status=0, epochs=2, **faults):
    env = PRELOAD | {name: str(number) for name, number in faults.items()}
    return drive("long_run", out=folder, epochs=epochs, env=env, status=status)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(folder).stderr == ""
    return folder


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_without_locks_it_warns_and_goes_on(tmp_path, unbroken, error):
    dead, elsewhere = (tmp_path / f"0.safetensors.{2**30 + i}.partial" for i in (0, 1))
    dead.touch()
    elsewhere.touch()
    os.utime(dead, (0, time.time() - 7200))
    assert train(tmp_path, FLOCK_FAILS=error).stderr.count("has no locks") == 1
    assert weight_bytes(tmp_path) == weight_bytes(unbroken)
    assert list(tmp_path.glob("*.partial")) == [elsewhere]


@pytest.mark.parametrize("error", [errno.EINVAL, errno.EOPNOTSUPP])
def test_without_syncs_it_goes_on(tmp_path, unbroken, error):
    train(tmp_path, FOLDER_SYNC_FAILS=error, FILE_SYNC_FAILS=error)
    assert weight_bytes(tmp_path) == weight_bytes(unbroken)


@pytest.mark.parametrize("fault", ["FILE_SYNC_FAILS", "FOLDER_SYNC_FAILS"])
def test_a_sync_that_loses_data_is_a_failure(tmp_path, fault):
    assert os.strerror(errno.EIO) in train(tmp_path, status=1, **{fault: errno.EIO}).stderr


@pytest.mark.parametrize("read", [*range(1, 10), 30])
def test_a_failed_read_is_reported_and_changes_nothing(tmp_path, unbroken, read):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    errors = train(folder, status=1, epochs=3, READ_FAILS=read).stderr
    assert os.strerror(errno.EIO) in errors
    assert "damaged" not in errors
    assert subprocess.run(["diff", "-r", folder, unbroken]).returncode == 0
