"""Functions that misbehave, writes that are interrupted, and limits."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from checks import TESTS, row_of

import stablab
from stablab import StablabError
from stablab.cli import main
from stablab.commands.sweep.sweeper import Sweeper
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.options.study import Study
from stablab.report import files
from stablab.storage import write_atomically

UNRULY = """
import atexit, ctypes, os, signal, sys
import numpy as np

def good(x): return x / 2
def prints(x):
    print("from Python")
    os.write(1, b"from a descriptor\\n")
    ctypes.CDLL(None).puts(b"from C")
    atexit.register(print, "at exit")
    return x / 2
def mutates(x):
    x /= 2
    return x
def wider(x): return x.astype(np.float64) / 2
def narrower(x): return (x / 2).astype(np.float16)
def shorter(x): return x[:3] / 2
def ragged(x): return x[x > 0]
def empty(x): return x[:0]
def nothing(x): x / 2
def dated(x): return x.astype(int).astype("datetime64[s]")
def raises(x): raise KeyError("no such layer")
def refuses(x):
    if np.any(x > 100): raise ValueError("too big")
    return x / 2
def exits(x): sys.exit(0)
def exits_at_times(x):
    if np.any(x > 100): sys.exit(0)
    return x / 2
def cancels(x): raise GeneratorExit
def random(x): return x * np.random.rand(*x.shape).astype(x.dtype)
def vanishes(x): os._exit(0)
def crashes(x): os.kill(os.getpid(), signal.SIGKILL)
def hangs(x):
    while True: pass
def waits(x):
    open("waiting", "w").write("now")
    signal.pause()
"""
QUICK = "dtype = 'float32'\nsamples = 200\nno_grad = true\nno_plot = true\n"
AGAINST_GOOD = "reference = 'unruly.py:good'"
ERRORS = {
    "shorter": (AGAINST_GOOD, "returns shapes [(3,)], but unruly.py:good gives [(8,)]"),
    "ragged": ("", "outputs change shape with its input"),
    "empty": ("", "returned an empty array"),
    "nothing": ("", "returned None, and changed no argument"),
    "dated": ("", "returned datetime64"),
    "raises": ("", "raised KeyError: 'no such layer' (unruly.py:22)"),
    "exits": ("", "raised SystemExit: 0 (unruly.py:26)"),
    "exits_at_times": ("", "on some inputs it exits, with SystemExit: 0 (unruly.py:28)"),
    "cancels": ("", "stopped by GeneratorExit (unruly.py:30)"),
    "random": ("", "different results for the same input"),
    "vanishes": ("", "exited with code 0 before the study was done"),
    "crashes": ("", "ended by a signal"),
    "hangs": ("timeout = 1", "did not finish within the timeout of 1 s"),
}
COMMAND = [sys.executable, "-m", "stablab"]


def write_studies(folder, **studies):
    """Each is named after its function, and has these further keys."""
    (folder / "unruly.py").write_text(UNRULY)
    tables = (f"[[study]]\nname='{k}'\ntarget='unruly.py:{k}'\n{x}\n" for k, x in studies.items())
    (folder / "s.toml").write_text(QUICK + "".join(tables))


def in_a_process(folder, *words):
    return subprocess.run([*COMMAND, *words], cwd=folder, capture_output=True, text=True)


def earlier_result(study):
    """The file and the content of a result that running this study would replace."""
    document = json.loads((TESTS / "result_schema_1.json").read_text())
    content = json.dumps({**document, "name": study, "study_file": "../../s.toml"}).encode()
    write_atomically(file := Path("out", study, "result.json"), content)
    return file, content


def here(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    write_studies(tmp_path, good="")


@pytest.fixture(scope="module")
def unruly_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    failing = {name: keys for name, (keys, _) in ERRORS.items()}
    write_studies(folder, **failing, prints="", good="")
    return in_a_process(folder, "run", "s.toml", "--json"), folder / "stablab-results"


@pytest.mark.parametrize("name", ERRORS)
def test_an_unruly_function_is_an_error_of_its_own_study(name, unruly_run):
    done, _ = unruly_run
    assert ERRORS[name][1] in json.loads(done.stdout)["errors"][name]
    assert f"error: study {name!r} of s.toml" in done.stderr


def test_the_studies_after_unruly_ones_still_run(unruly_run):
    done, out = unruly_run
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert [row["verdict"] for row in json.loads(done.stdout)["results"]] == ["stable"] * 2
    assert {path.parent.name for path in out.glob("*/result.json")} == {"prints", "good"}


@pytest.mark.parametrize(
    "function, keys, code",
    [("exits_at_times", "", 2), ("vanishes", "", 2), ("refuses", AGAINST_GOOD, 1)],
)
def test_the_gate_does_not_pass_them(function, keys, code, tmp_path, capfd):
    write_studies(tmp_path, good="", **{function: keys})
    assert here("check", "s.toml", "--json") == code
    assert json.loads(capfd.readouterr().out)["results"][0]["verdict"] == "stable"


def test_prints_of_every_kind_leave_json_alone(tmp_path):
    done = in_a_process(tmp_path, "eval", "unruly.py:prints", "--at=x=3", "--dtype=fp32", "--json")
    assert json.loads(done.stdout)["results"][0]["witness"]["computed"] == [1.5]
    assert {"from Python", "from a descriptor", "from C", "at exit"} == {*done.stderr.splitlines()}


def test_a_jax_print_runs_for_the_real_inputs_and_not_for_padding():
    jax, seen = pytest.importorskip("jax"), []

    def talks(x):
        jax.debug.print("{}", x)
        jax.debug.callback(seen.append, x)
        return x / 2

    result = stablab.sweep(talks, data={"x": [1.0, 3.0]}, dtype="float32", framework="jax")
    assert [row.verdict for row in result.results] == ["stable"] * 2
    assert 2 <= len(seen) < 200


def sweep(function, **options):
    return stablab.sweep(f"unruly.py:{function}", dtype="float32", grad=False, **options)


def test_a_mutated_argument_reaches_neither_the_witness_nor_the_caller():
    x = np.array([[6.0, 10.0]], np.float32)
    row = row_of(sweep("mutates", data={"x": x}, shape={"x": 2}))
    assert (row.verdict, x.tolist()) == ("stable", [[6, 10]])
    assert (row.witness.inputs["x"], row.witness.computed) in [(6, [3]), (10, [5])]


@pytest.mark.parametrize(
    "function, dtype, verdict",
    [("wider", "float64", "stable"), ("narrower", "float16", "unstable")],
)
def test_another_dtype_is_judged_as_it_comes(function, dtype, verdict):
    result = sweep(function, samples=200, reference="unruly.py:good")
    assert row_of(result).verdict == verdict
    assert f"returns {dtype}, judged unrounded, for inputs in float32" in result.notes[0]


def test_raising_marks_a_domain_unless_a_reference_has_a_value_there():
    data = {"x": [1.0, 2.0, 101.0]}
    own, against = (
        sweep("refuses", data=data),
        sweep("refuses", data=data, reference="unruly.py:good"),
    )
    assert (row_of(own).verdict, row_of(own).excluded) == ("stable", 1)
    assert (row_of(against).verdict, row_of(against).nonfinite) == ("unstable", 1)
    assert all("ValueError: too big (unruly.py:24)" in r.notes[0] for r in (own, against))


def test_a_check_that_only_rounding_trips_is_a_failure():
    def guarded(x):
        if not np.all(np.isfinite(y := np.exp(x))):
            raise FloatingPointError("overflow")
        return np.log1p(y)

    row = row_of(stablab.sweep(guarded, data={"x": [1.0, 12.0]}, dtype="float16", grad=False))
    assert (row.verdict, row.nonfinite) == ("unstable", 1)


def failing(fault):
    def fail(*_):
        raise fault

    return fail


@pytest.mark.parametrize("step", ["os.fsync", "pathlib.Path.replace"])
@pytest.mark.parametrize(
    "fault, seen",
    [
        (OSError(errno.ENOSPC, "No space left"), StablabError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_no_other(step, fault, seen, monkeypatch):
    write_atomically(path := Path("out/file"), b"old")
    monkeypatch.setattr(step, failing(fault))
    with pytest.raises(seen):
        write_atomically(path, b"new")
    assert (os.listdir("out"), path.read_bytes()) == (["file"], b"old")


def test_a_kill_during_a_write_leaves_the_old_file():
    Path("file").write_text("old")
    code = (
        "import os, pathlib; from stablab.storage import write_atomically\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "write_atomically(pathlib.Path('file'), b'new')"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert Path("file").read_text() == "old"


def test_a_disk_that_fills_keeps_finished_studies_and_valid_json(tmp_path, monkeypatch, capfd):
    write_studies(tmp_path, good="", wider="")
    old, content = earlier_result("wider")

    def room_for_one(_):
        monkeypatch.setattr(os, "fsync", failing(OSError(errno.ENOSPC, "No space left")))

    monkeypatch.setattr(os, "fsync", room_for_one)
    assert here("run", "s.toml", "--out", "out", "--json") == 2
    assert "No space left" in json.loads(capfd.readouterr().out)["errors"]["wider"]
    assert (files.load("out/good").name, old.read_bytes()) == ("good", content)


@pytest.mark.parametrize("how, code", [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_interrupted_run_keeps_finished_studies(how, code, tmp_path):
    write_studies(tmp_path, good="", waits="timeout = 120")
    old, content = earlier_result("waits")
    os.mkfifo("waiting")
    start = (  # a background job inherits an ignored Ctrl-C
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from stablab.cli import main; main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", start, "run", "s.toml", "--out", "out"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        Path("waiting").read_text()
        process.send_signal(how)
        errors = process.communicate(timeout=60)[1]  # it ends only once the worker has gone too
    assert process.returncode == code and b"Traceback" not in errors
    assert (files.load("out/good").name, old.read_bytes()) == ("good", content)


def test_keys_from_a_later_release_of_the_same_schema_are_ignored():
    result = stablab.evaluate("softplus:naive", at={"x": 12}, dtype="float16")
    Path("result.json").write_text(json.dumps({**result.to_dict(), "later": 1}))
    assert files.load(".").to_dict() == result.to_dict()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"samples": "1e12"}, "samples is 1,000,000,000,000"),
        ({"shape": {"x": "100000,100000"}}, "x has 10,000,000,000 elements"),
        ({"shape": {"x": [1] * 40}}, "x has 40 axes"),
        ({"shape": {"x": 10**6}, "samples": 10**7}, "10,000,000,000,000 numbers"),
        ({"vary": {"length": "8,1e10"}}, "10,000,000,000 elements"),
        ({"vary": {"length": [10**6]}, "samples": 10**7}, "10,000,000,000,000 numbers"),
    ],
)
def test_limits_refuse_before_the_function_is_called(options, message):
    with pytest.raises(StablabError, match="over the limit") as error:
        stablab.sweep(lambda x: pytest.fail("called"), **options)
    assert message in str(error.value)


def test_ten_billion_samples_are_planned_in_bounded_chunks():
    chunks = Sweeper(
        Evaluators(resolve(Study.of("exp:direct", dtype="float32", samples="1e10", grad=False)))
    ).chunks
    assert sum(chunk.count for chunk in chunks) == 10**10
    assert max(chunk.count for chunk in chunks) <= 2**17


def test_a_graph_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr("stablab.evaluation.formula.MAX_STEP_ELEMENTS", 60)
    with pytest.raises(StablabError, match="64 elements, over the limit"):
        stablab.sweep(lambda x: np.sum(x[:, None] * x), dtype="float32")
    monkeypatch.setattr("stablab.tracing.recorder.MAX_NODES", 50)
    with pytest.raises(StablabError, match="more than 50 operations"):
        stablab.sweep(lambda x: sum(x * n for n in range(60)), dtype="float32")


@pytest.mark.parametrize(
    "function", [lambda x: np.convolve(x, x), lambda x: np.fft.fft(x).real], ids=["conv", "fft"]
)
def test_a_quadratic_table_is_refused_before_it_is_made(function):
    with pytest.raises(StablabError, match=r"needs a step of .* over the limit"):
        stablab.sweep(function, shape={"x": 16411}, dtype="float32")  # a prime


def test_a_study_does_not_keep_a_copy_of_its_data_for_each_format():
    study = Study.of("softmax:shifted", data={"x": np.ones((2**17, 8))}, dtype="fp16,fp32,fp64")
    tracemalloc.start()
    try:
        sweeper = Sweeper(Evaluators(resolve(study)))
        assert sweeper.chunks
        assert tracemalloc.get_traced_memory()[0] < study.data["x"].nbytes
    finally:
        tracemalloc.stop()


def test_a_timeout_stops_a_function_that_is_stuck_in_c(capfd):
    Path("stuck.py").write_text("def f(x): return sum(range(10**15))")
    assert here("sweep", "stuck.py:f", "--timeout", "2") == 2
    assert "timeout of 2 s, and was stopped at stuck.py:1" in capfd.readouterr().err


def test_a_value_that_escapes_the_tracer_gets_no_verdict():
    def two_faced(x):
        return x * (2 if "numpy.ndarray" in object.__repr__(x) else 3)

    with pytest.raises(StablabError, match=r"does not reproduce .* --reference"):
        stablab.sweep(two_faced, dtype="float32", samples=8)
