"""Whatever stops a command is one line on standard error, and never exit code 1."""

import os
import subprocess
import sys

import pytest
from gate_runs import runner

from stablab import StablabError
from stablab.crashes import starting_workers
from stablab.parallel.isolation import Isolation

CHECK = "check k.py:good --dtype float16 --at x=1"
PROGRAM = """
import atexit, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
def ctrl_c(): signal.raise_signal(signal.SIGINT)
def on_import(act):
    class Finder:
        def find_spec(self, name, *_):
            if name == "typer": act()
    sys.meta_path.insert(0, Finder())
def disguised():
    try: ctrl_c()
    except KeyboardInterrupt: raise ImportError("failed to initialise") from None
def in_a_destructor():
    type("Object", (), {{"__del__": lambda _: ctrl_c()}})()
    for _ in range(6000): time.sleep(0.01)
    print("it went on")
def exhaust(): raise MemoryError
def instead(act):
    import stablab.cli.app
    stablab.cli.app.dispatch = lambda _: act()
{}
import stablab.__main__
"""


def in_a_process(words, before="", **streams):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(before), *words.split()],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        env=environment,
        text=True,
    )
    assert not done.stdout
    return done.returncode, done.stderr


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("STABLAB_TRACEBACK", raising=False)
    return runner(tmp_path, monkeypatch, capfd)


@pytest.fixture
def full():
    if not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    with open("/dev/full", "w") as stream:
        yield stream


@pytest.mark.parametrize(
    "words, before",
    [
        ("--help", ""),
        (CHECK, ""),
        ("list --json", ""),
        ("", "instead(lambda: atexit.register(print, 'late'))"),
    ],
    ids=["help", "gate", "json", "at exit"],
)
def test_output_to_a_full_disk(run, full, words, before):
    said = "error: cannot write the output: No space left on device\n"
    assert in_a_process(words, before, stdout=full) == (2, said)


def test_errors_to_a_full_disk(full):
    assert in_a_process("--no-such-flag", stderr=full)[0] == 2


@pytest.mark.parametrize("words", ["--help", "list"])
def test_output_to_a_closed_pipe(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        found = in_a_process(words, stdout=pipe)
    assert found == (2, "error: cannot write the output: Broken pipe\n")


@pytest.mark.parametrize(
    "before",
    [
        "on_import(ctrl_c)",
        "on_import(disguised)",
        "on_import(in_a_destructor)",
        "instead(lambda: atexit.register(ctrl_c))",
    ],
)
def test_ctrl_c_while_starting_or_exiting(before):
    assert in_a_process("--version", before) == (130, "interrupted\n")


def test_ctrl_c_is_silent_in_a_fork():
    fork = "import os; instead(lambda: os.wait() if os.fork() else ctrl_c())"
    assert in_a_process("", fork) == (0, "")


def test_ctrl_c_does_not_reach_workers():
    code = "import signal; signal.signal(2, signal.default_int_handler); signal.raise_signal(2)"
    with starting_workers():
        assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode != 0


def test_memory_runs_out_while_starting():
    assert in_a_process("--version", "on_import(exhaust)") == (2, "error: out of memory\n")


@pytest.mark.parametrize(
    "error, code, said",
    [
        (MemoryError("Unable to allocate 8 TiB"), 2, "error: out of memory: Unable to allocate"),
        (IndexError("two\nlines"), 2, "error: unexpected IndexError at test_exit_codes.py:"),
        (EOFError(), 2, "error: unexpected EOFError"),
        (SystemExit(1), 2, "error: unexpected SystemExit"),
        (SystemExit("giving up"), 2, "error: unexpected SystemExit"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_an_exception_in_a_gate_is_one_line(run, monkeypatch, error, code, said):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("stablab.commands.check.gate.GateRun.check_study", fail)
    found, _, err = run(CHECK)
    assert found == code and err.strip().startswith(said) and "\n" not in err.strip()


def test_the_traceback_can_be_had_for_a_bug_report(run, monkeypatch):
    monkeypatch.setattr("stablab.commands.check.gate.GateRun.check_study", lambda *_: 1 / 0)
    monkeypatch.setenv("STABLAB_TRACEBACK", "1")
    code, _, err = run(CHECK)
    assert code == 2 and "Traceback" in err and "in check" in err


def test_an_exception_in_the_second_process_is_one_line(capfd, monkeypatch):
    monkeypatch.delenv("STABLAB_TRACEBACK", raising=False)

    def unreadable(progress):
        return type("Huge", (), {"__reduce__": lambda _: (bytes, (2**62,))})()

    failures = [
        (lambda progress: [].pop(), "unexpected IndexError"),
        (lambda progress: bytes(2**62), "out of memory"),
        (lambda progress: lambda: 0, "the process that ran it failed: unexpected"),
        (unreadable, "its result could not be read: out of memory"),
    ]
    with Isolation() as isolation:
        for work, said in failures:
            with pytest.raises(StablabError, match=said):
                isolation.call(work)
    assert capfd.readouterr().err == ""


def test_a_function_that_runs_out_of_memory_is_an_error_and_no_failure(run):
    with open("m.py", "w") as file:
        file.write("def f(x):\n    if (x > 100).any(): bytes(2**62)\n    return x\ng = lambda x: x")
    code, _, err = run("check m.py:f --reference m.py:g --dtype float32 --samples 64 --no-grad")
    assert (code, err) == (2, "error: out of memory\n")
