"""Local workers and a Dask cluster give what one process does."""

import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import stablab
from stablab.commands.sweep import schedule
from stablab.commands.sweep.sweeper import Sweeper

QUICK = {"dtype": "float16,float32", "samples": 300}
SCALE = 1.0


@pytest.fixture
def measured_here(monkeypatch):
    """The chunks that this process measures itself."""
    chunks, measure = [], Sweeper.measure
    monkeypatch.setattr(Sweeper, "measure", lambda self, x: chunks.append(x) or measure(self, x))
    return chunks


def findings(result):
    return {key: value for key, value in result.to_dict().items() if key != "environment"}


def branching(x):
    if x > 100:
        raise ValueError(f"{x} is too large")
    return np.float64(np.log(1 + np.exp(SCALE * x))) if x > -3 else np.float64(x * x)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (["softmax:naive", "softmax:shifted"], QUICK),
        ([branching, lambda x: np.float64(x)], {**QUICK, "shape": {"x": "scalar"}}),
        (["sigmoid:naive", "sigmoid:exp_ratio"], {"dtype": "float16", "exhaustive": True}),
    ],
)
def test_results_are_the_same_for_any_jobs(targets, options, measured_here, monkeypatch, tmp_path):
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path))
    monkeypatch.setitem(globals(), "SCALE", 2.0)  # which a worker's own import would not see
    shared = stablab.compare(*targets, jobs=2, **options)
    assert not measured_here
    assert findings(shared) == findings(stablab.compare(*targets, jobs=1, **options))
    assert bool(shared.notes) == (branching in targets)


def test_a_function_that_cannot_be_sent_runs_here(measured_here):
    lock = threading.Lock()

    def locked(x):
        with lock:
            return np.exp(x)

    assert stablab.sweep(locked, jobs=2, **QUICK).verdict == "stable"
    assert len(measured_here) == 2


def test_a_file_that_cannot_be_pickled_is_loaded_by_name(tmp_path, measured_here):
    (tmp_path / "locked.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef f(x):\n    with LOCK:\n        return x * x"
    )
    assert stablab.sweep(f"{tmp_path}/locked.py:f", jobs=2, **QUICK).verdict == "stable"
    assert not measured_here


def test_a_function_that_differs_in_a_worker_runs_here(measured_here):
    parent = os.getpid()
    stablab.sweep(lambda x: x * (2 if os.getpid() == parent else 3), jobs=2, **QUICK)
    assert len(measured_here) == 2


def test_an_error_in_a_worker_is_that_of_a_serial_run():
    def changing(x):
        return np.cumsum(x[:4] if np.abs(x).max() > 50 else x)

    messages = []
    for jobs in (1, 2):
        with pytest.raises(stablab.StablabError, match="shape") as raised:
            stablab.sweep(
                changing, reference=lambda x: np.cumsum(x), shape={"x": 8}, jobs=jobs, **QUICK
            )
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_workers_start_only_where_they_pay(measured_here, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda: 2)

    def chunks_here():
        measured_here.clear()
        stablab.sweep("exp:direct", dtype="float32", samples=400_000, grad=False)
        return len(measured_here)

    everything = chunks_here()
    assert everything >= 4
    monkeypatch.setattr(schedule, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(schedule, "_WORKER_SECONDS", 1e-6)
    assert chunks_here() == 1
    monkeypatch.setattr("multiprocessing.parent_process", lambda: "a pool")
    assert chunks_here() == everything


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs forks and two cores"
)
def test_the_command_forks_for_the_catalogue_alone_and_writes_the_same_files(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / "own.py").write_text("def f(x):\n    return x * x")
    logged = (
        "import os, sys; os.register_at_fork(before=lambda: print('fork', file=sys.stderr)); "
        "from stablab.cli import main; main()"
    )

    def forks(target, out, *flags):
        command = ["sweep", target, "--dtype", QUICK["dtype"], "--samples", "256", "--out", out]
        done = subprocess.run(
            [sys.executable, "-c", logged, *command, *flags],
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
        return done.stderr.split().count(b"fork")

    assert forks("own.py:f", "own") == forks("softplus:naive", "one", "--jobs", "1") == 0
    assert forks("softplus:naive", "many") > 0
    one, many = (
        {x.name: x.read_bytes() for x in (tmp_path / k).iterdir()} for k in ("one", "many")
    )
    assert len(one) == 4 and one == many


@pytest.mark.parametrize("jobs", [0, "many", 1.5])
def test_jobs_must_be_a_count(jobs):
    with pytest.raises(stablab.StablabError, match="jobs must be a whole number"):
        stablab.sweep("exp", jobs=jobs)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler on loopback, and two worker processes that are not restarted."""
    distributed = pytest.importorskip("distributed")
    folder = tmp_path_factory.mktemp("cluster")
    serve = (
        "import asyncio, sys, distributed\n"
        "async def main():\n"
        "    async with distributed.Worker(sys.argv[1], nthreads=1, host='127.0.0.1',\n"
        "            dashboard_address='127.0.0.1:0', local_directory='.') as worker:\n"
        "        await worker.finished()\n"
        "asyncio.run(main())"
    )
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(folder),
    ) as local:
        command = [sys.executable, "-c", serve, local.scheduler_address]
        processes = [subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) for _ in "ab"]
        try:
            local.wait_for_workers(2, timeout=60)
            yield local.scheduler_address, processes
        finally:
            for process in processes:
                process.kill()
                process.wait()


def test_a_cluster_refuses_what_it_cannot_reproduce(cluster):
    lock, parent = threading.Lock(), os.getpid()
    for function, message in [
        (lambda x: x if lock else -x, "cannot be pickled"),
        (lambda x: x * (2 if os.getpid() == parent else 3), "other results on a worker"),
    ]:
        with pytest.raises(stablab.StablabError, match=message):
            stablab.sweep(function, cluster=cluster[0], **QUICK)


def test_a_cluster_needs_no_files_and_survives_a_killed_worker(
    cluster, tmp_path, monkeypatch, measured_here
):
    address, processes = cluster
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / "cache"))
    sources = {
        "sent_early.py": "import numpy as np\ndef grow(x):\n    return np.exp(x)",
        "sent_late.py": "ONE = 1",
        "sent.py": "import numpy as np, sent_early\ndef f(x):\n    from sent_late import ONE\n"
        "    return np.log(ONE + sent_early.grow(x))",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    target = f"{tmp_path}/sent.py:f"
    options = {"dtype": "float32", "exhaustive": True, "range": {"x": (80, 92)}, "grad": False}
    alone = stablab.sweep(target, jobs=1, **options)
    killed_at = []

    def progress(done, what):
        for name in sources:
            (tmp_path / name).unlink(missing_ok=True)
        if done and not killed_at:
            processes[0].kill()
            killed_at.append(done)

    measured_here.clear()
    shared = stablab.sweep(target, cluster=address, progress=progress, **options)
    assert killed_at[0] < 0.1
    assert not measured_here
    assert shared.results[0].points == 12 * 2**17 + 1
    assert findings(shared) == findings(alone)


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("stablab.parallel.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as own:  # bound but not listening, so that the port is nobody else's
        own.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(stablab.StablabError, match=f"cannot reach .* at {address}"):
            stablab.sweep("exp", cluster=address, **QUICK)
    with pytest.raises(stablab.StablabError, match="cannot reach"):
        stablab.sweep("exp", cluster="127.0.0.1:port", **QUICK)
