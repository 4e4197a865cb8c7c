import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TORCHLOOP_BUILD", ROOT / "build" / "release"))
DRIVER = BUILD / "bin" / "driver"
DATA = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchloop/fashion-mnist"

# The checkout's Python package, for the tests and the programs that they start.
sys.path.insert(0, str(ROOT / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [sys.path[0], os.environ.get("PYTHONPATH")])
)

# These need PyTorch's wheel, of 6 GB. So does timm, through the torchvision that pip has.
# The fine-tuning of distilgpt2 is here for the 700 MB that it takes.
ON_THE_WHEEL = {
    "test_fetch_content_with_the_libtorch_in_pytorchs_wheel",
    "test_the_resnet_gives_timms_logits_and_fine_tunes",
    "test_timms_efficientnet_trains_as_in_python",
    "test_from_python_tunes_an_adapter_that_peft_loads",
    "test_an_example_keeps_its_flags_and_json_keys[finetune]",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "wheel: needs PyTorch's wheel")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in ON_THE_WHEEL:
            item.add_marker("wheel")
            absent = "TORCHLOOP_WHEEL" not in os.environ
            item.add_marker(
                pytest.mark.skipif(absent, reason="it needs PyTorch's wheel; .ci/run runs it")
            )


def run(*command, status=0, timeout=300, **options):
    """Runs a command. `status` is what it must end with: a number, or "failure"."""
    with subprocess.Popen(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
        **options,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    ended = "failure" if status == "failure" and process.returncode != 0 else process.returncode
    assert ended == status, out[-3000:] + err[-3000:]
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def drive(command, launcher=(), status=0, env=None, **arguments):
    words = [f"{name}={value}" for name, value in arguments.items()]
    return run(*launcher, DRIVER, command, *words, status=status, env=os.environ | (env or {}))


def cmake_setting(name):
    lines = (BUILD / "CMakeCache.txt").read_text().splitlines()
    return next((line.partition("=")[2] for line in lines if line.startswith(name + ":")), "")


def mpirun(ranks):
    program = cmake_setting("MPIEXEC_EXECUTABLE")
    if not Path(program).is_file():
        pytest.skip("this build found no MPI")
    # Shared memory between the ranks, so that nothing leaves this machine.
    local = ["--host", f"127.0.0.1:{ranks}", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    return [program, "--allow-run-as-root", "--oversubscribe", *local, "-n", ranks]


def torchrun(*options, processes=2):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    return [*launcher, "--local-addr", "127.0.0.1", "--nproc-per-node", processes, *options]


def results(folder, rank=0):
    return json.loads((folder / f"{rank}.json").read_text())


def weight_bytes(folder, rank=0):
    return (folder / f"{rank}.safetensors").read_bytes()


def distance(first, second):
    """The largest difference between two safetensors files."""
    import numpy as np
    from safetensors.numpy import load_file

    a, b = load_file(first), load_file(second)
    assert a.keys() == b.keys()
    return np.max([np.abs(a[key] - b[key]).max() for key in a])


def assert_same_run(folder, expected, ranks, limit):
    for rank in ranks:
        assert distance(folder / f"{rank}.safetensors", expected / "0.safetensors") <= limit
        for found, wanted in zip(
            results(folder, rank)["history"], results(expected)["history"], strict=True
        ):
            assert found[:3] == wanted[:3]
            assert found[3] == pytest.approx(wanted[3], abs=limit)
