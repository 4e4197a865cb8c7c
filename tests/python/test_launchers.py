"""Jobs as clusters start and end them: other launchers, restarts, signals and real networks."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import DRIVER, ROOT, assert_same_run, drive, mpirun, results, run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    drive("long_run", mpirun(2), out=folder, epochs=4)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_two_torchrun_agents_survive_a_workers_death(tmp_path, unbroken):
    endpoint = f"127.0.0.1:{free_port()}"

    def agent(number):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes", 2]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "test"]
        launcher += ["--rdzv-conf", f"is_host={number}", "--local-addr", "127.0.0.1"]
        mishap = {"mishap": "kill", "victim": 1, "at": 20, "once": 1}
        shown = ["sh", "-c", 'echo "restarts $TORCHELASTIC_RESTART_COUNT"; exec "$0" "$@"']
        return drive(
            "long_run",
            [*launcher, "--max-restarts", 1, *shown],
            engine="store",
            out=tmp_path,
            epochs=4,
            **mishap,
        ).stdout

    with ThreadPoolExecutor(2) as pool:
        printed = "".join(pool.map(agent, (0, 1)))
    # The agent whose worker lived does not count the restart.
    assert sorted(re.findall(r"restarts (\d)", printed)) == ["0", "0", "0", "1"]
    assert printed.count("epoch 1/4") == 1
    assert_same_run(tmp_path, unbroken, [0, 1], 0)


@pytest.mark.parametrize(("rank", "message"), [(0, "the first is rank 1"), (1, "did not meet")])
def test_a_process_that_is_alone_at_the_store_fails_at_the_timeout(rank, message):
    env = {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    assert message in drive("describe", engine="store", timeout=1, env=env, status=1).stderr


def as_launcher_without_size(variable):
    script = f'export {variable}=$OMPI_COMM_WORLD_RANK; unset OMPI_COMM_WORLD_SIZE; exec "$0" "$@"'
    return [*mpirun(2), "sh", "-c", script]


@pytest.mark.parametrize("variable", ["PALS_RANKID", "PMI_RANK"])
def test_a_launcher_that_gives_no_size_makes_one_group(tmp_path, unbroken, variable):
    drive("long_run", as_launcher_without_size(variable), out=tmp_path, epochs=4)
    assert_same_run(tmp_path, unbroken, [0, 1], 0)
    assert "one of several" in drive("without_group", env={variable: "1"}, status=1).stderr


@pytest.mark.parametrize("moment", ["join", "fit_end", "exit"])
def test_a_rank_that_hangs_ends_the_others(tmp_path, moment):
    late = ["sh", "-c", '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || exec sleep 300; exec "$0" "$@"']
    launcher = mpirun(2) + late * (moment == "join")
    start = time.monotonic()
    failed = drive(
        "long_run",
        launcher,
        out=tmp_path,
        epochs=1,
        timeout=4,
        mishap="hang",
        victim=1,
        when=moment,
        status="failure",
    )
    assert time.monotonic() - start < 60  # the victim would hang for five minutes
    assert "timeout of 4 s" in failed.stderr


def test_the_manuals_way_to_interrupt_mpirun_saves(tmp_path, unbroken):
    (script,) = re.findall(
        r"```sh\n(#!/bin/bash\nsetsid .*?)```",
        (ROOT / "docs/distributed.md").read_text(),
        re.DOTALL,
    )
    job = [*mpirun(2), DRIVER, "long_run", f"out={tmp_path}", "epochs=4", "mishap=wait", "at=20"]
    script = script.replace("mpirun -n 4 ./train", shlex.join(map(str, job)))
    with subprocess.Popen(
        ["bash", "-c", script],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line == "waiting\n")
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        process.communicate(timeout=60)
    assert process.returncode == 0
    assert results(tmp_path)["stopped_by"] == "StopOnSignal"
    drive("long_run", mpirun(2), out=tmp_path, epochs=4)
    assert_same_run(tmp_path, unbroken, [0, 1], 0)


# With its own process numbers, so that all that it starts ends with it.
ISOLATED = (
    "unshare --user --map-root-user --net --uts --pid --fork --kill-child --mount-proc".split()
)


def on_two_hosts(folder, cut_link=False, **arguments):
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2's ip")
    probe = subprocess.run(
        [*ISOLATED, "ip", "link", "add", "near", "type", "veth", "peer", "far"],
        capture_output=True,
        text=True,
    )
    if probe.returncode != 0:
        pytest.skip(f"network namespaces cannot be made here: {probe.stderr}")
    words = [f"{name}={value}" for name, value in arguments.items()]
    script = ROOT / "tests/support/two-hosts"
    env = os.environ | {"CUT_LINK_AT": "waiting" if cut_link else ""}
    return run(
        *ISOLATED,
        script,
        mpirun(2)[0],
        DRIVER,
        "long_run",
        f"out={folder}",
        *words,
        env=env,
        timeout=120,
    )


def test_mpirun_trains_across_two_hosts(tmp_path):
    drive("long_run", out=tmp_path / "one", epochs=4, noisy=0)
    link = json.loads(on_two_hosts(tmp_path / "two", epochs=4, noisy=0).stdout.splitlines()[-1])
    assert link["status"] == 0
    assert link["bytes"] > 28 * 131 * 4  # the gradients of 28 updates
    assert_same_run(tmp_path / "two", tmp_path / "one", [0, 1], 1e-5)


def test_when_the_link_goes_down_both_ranks_end_and_the_run_resumes(tmp_path, unbroken):
    broken = on_two_hosts(tmp_path, cut_link=True, epochs=4, timeout=8, mishap="wait", at=20)
    link = json.loads(broken.stdout.splitlines()[-1])
    assert link["ranks_at_cut"] == 2
    assert link["seconds_to_end"] < 30  # the wait, the timeout and MPI's farewell take 14
    assert "timeout of 8 s" in broken.stderr
    assert "epoch 1/4" not in on_two_hosts(tmp_path, epochs=4).stdout
    assert_same_run(tmp_path, unbroken, [0, 1], 0)
