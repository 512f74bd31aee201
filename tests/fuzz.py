"""Feeds stablab damaged flags, files and source. A traceback or a hang is a fault.

    python tests/fuzz.py flags --seconds 600

Each case is made from its number alone, so `--first N --cases 1` repeats one. Everything runs in
a scratch folder, and no case names a cluster or a path outside it.
"""

import argparse
import contextlib
import inspect
import io
import itertools
import json
import os
import random
import resource
import runpy
import shlex
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy
from fuzz_text import (
    ANNOTATIONS,
    CONDITIONS,
    EXAMPLES,
    LITERALS,
    NUMBERS,
    ODD,
    PROSE,
    STATEMENTS,
    at_times_damaged,
    damaged,
    grown,
)

import stablab
from stablab.cli import main
from stablab.cli.app import app
from stablab.commands.scan.discovery import discover
from stablab.crashes import TRACEBACK_VARIABLE
from stablab.evaluation.assumptions import Assumption
from stablab.evaluation.inference.choices import hints_of
from stablab.evaluation.resolve import resolve
from stablab.evaluation.signature import Signature
from stablab.evaluation.targets import find_targets
from stablab.formats import FLOAT16
from stablab.inputs.argument import Argument
from stablab.inputs.kinds import KINDS
from stablab.options import declarations
from stablab.options.declarations import AUDIT, COMMAND_LINE, FIX
from stablab.options.study import Study
from stablab.options.studyfile import CONTROL_KEYS
from stablab.parallel.isolation import Isolation

FLAGS = COMMAND_LINE.options | FIX.options | AUDIT.options
CALLBACKS = {command.name: command.callback for command in app.registered_commands}

HANG_SECONDS, MOST_BYTES = 20, 6 * 2**30
QUICK = "--dtype float16 --samples 8"
KERNELS = """import numpy as np
def f(x, eps=1e-3):
    return np.log(eps + np.exp(x))
def g(x, y):
    return np.sum(x * y) / np.sum(x)
def pick(x, label):
    return np.exp(x)[label]
def tree(x, y, mask=None, scale=2.0):
    return sum(np.sum(item) for item in x.values()) * np.exp(y[0] * scale)
class Scale:
    def __init__(self, size, gain=1.0):
        self.w = np.full(min(size, 9), gain)
    def __call__(self, x):
        return np.exp(x) * self.w.astype(x.dtype)[0]
def draw(rng):
    return {"x": rng.normal(size=3)}
"""
MODEL = """import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1)), torch.ones(1, 2) * 1e5
"""
NAMES = ["x", "x", "x", "y", "eps", "label", "axis", "length", "lo", "exclusive"]
TARGETS = ["k.py:f", "k.py:f", "k.py:g", "k.py:pick", "exp", "numpy:exp"]
TARGETS += ["k.py:Scale(2)", "k.py:Scale", "k.py:tree"]
TARGETS += ["softmax:naive", "softplus:naive", "clip:min_max", "cumprod:direct"]
WORDS = {
    "dtype": ["float16", "bf16", "f32", "float64", "half,float32", "int8"],
    "at": ["x=1", "x=[1,2]", "y=[[1],[2]]", "x=@x.npy", "x=[0]*3+[1]", "label=1", "x=[-inf,nan]"],
    "range": ["x=-5:5", "x=full", "x=0:0", "y=1e9:inf", "label=-3:3", "x=inf:inf", "eps=0:1"],
    "shape": ["x=3", "x=2,2", "x=scalar", "y=1", "label=scalar", "x=1,1,1"],
    "integer": ["label", "x", "x,y"],
    "data": ["x=x.npy", "x=t.csv", "y=t.csv:b", "x=x.npz:x", "x=k.py", "x=."],
    "inputs": ["k.py:draw", "k.py:f"],
    "set": ["eps=0", "axis=0", "axis=5", "lo=1", "exclusive=true", "y=2", "eps=[1,2]", "x=1"],
    "assume": ["x > 0", "0 < x < 1", "sum(x) == 1", "x[0] > x[1]", "not x", "x ** x > lo", "np.e"],
    "domain": [f"x={kind}" for kind in KINDS] + ["y=simplex", "label=label", "eps=positive"],
    "calls": ["calls", "calls", ".", "k.py"],
    "reach": ["typical", "plausible", "extreme"],
    "mode": ["cast", "autocast"],
    "plot_format": ["png", "svg"],
    "steps": ["1", "3"],
    "max_ratio": ["1", "2.5", "inf"],
    "vary": ["eps=1,2", "length=2,3", "axis=0,1", "lo=-1,50"],
    "reference": [*TARGETS, "float64", "float64", "f32"],
    "framework": ["numpy"],
    "device": ["cpu", "cuda", "cuda:9"],
    "cotangent": ["ones", "random", "[1,2]", "1", "[[1],[2]]", "[nan,inf]"],
    "samples": ["1", "2", "5"],
    "seed": ["1", "7"],
    "jobs": ["1"],
    "budget": ["0.1"],
    "timeout": ["50"],
    "fail_on": ["unstable", "inaccurate", "stable"],
    "max_ulp": ["0", "3", "inf"],
    "baseline": ["base.json", "new.json", "k.py", "."],
    "junit": ["out/j.xml", ".", "k.py/j.xml"],
    "markdown": ["out/m.md", "."],
    "out": ["out", "k.py", "k.py/out"],
}
WRITTEN = {"baseline", "junit", "markdown", "out"}
COMMANDS = [
    "list {}",
    "eval {} --dtype float16 --at x=[1,2]",
    f"sweep {{}} {QUICK} --no-plot",
    f"compare {{}} {{}} {QUICK} --no-plot",
    f"check {{}} {QUICK}",
    f"explain {{}} {QUICK} --budget 0.1",
    f"hunt {{}} {QUICK} --budget 0.1",
    f"fix {{}} {QUICK} --budget 0.1",
    f"run s.toml {QUICK} --no-plot",
]
STUDY = 'dtype = "float16"\nsamples = 8\nno_plot = true\n\n[[study]]\ntarget = "k.py:f"\n'
TABLES = [
    "a,b\n1.5,2\n-3e2,nan\n",
    "Title\n\nx;y\n1,5;2\n1.234,5;-inf\n",
    ",0,1\n0,1.0,2.0\n1,3.0,4.0\n",
    'sep=;\n"x"\n"1 000,5"\n""\n',
    "# note\n1\t2\t\n3\t4\t\n",
    "1 2 3\n4 5 6",
    'name|x\ncat|"1,000.5"\ndog|#N/A\n',
]


def word(rng, key):
    """A flag's value: sound, nearly so, or neither."""
    sound = rng.choice(WORDS.get(key, TARGETS))
    if rng.random() < (0.9 if key == "target" else 0.6):
        return sound
    odd = rng.choice([rng.choice(NUMBERS), rng.choice(ODD)])
    named = f"{sound.partition('=')[0]}={odd}" if "=" in sound else odd
    if key in WRITTEN:
        return f"out{odd}"
    if key in ("samples", "jobs", "budget", "steps"):
        return odd
    return rng.choice([odd, named, named, damaged(rng, sound)])


def anything(rng, depth=2):
    """A value of JSON or TOML."""
    if depth and rng.random() < 0.4:
        items = [anything(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, {rng.choice(NAMES): item for item in items}])
    numbers = [0, 1, 2, -1, -99, 0.5, 5e-324, 1e308, -1e308, 2**63 - 1, 10**400, True, None]
    return rng.choice(rng.choice([numbers, numbers, NUMBERS, ODD]))


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return "1979-05-27" if value is None else json.dumps(value, ensure_ascii=False)


def edited(rng, document):
    """JSON with some values replaced, most often by ones of their own type, or dropped."""
    document = json.loads(document)
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key, value = None, None, document
        while value and isinstance(value, dict | list) and (key is None or rng.random() < 0.93):
            parent = value
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value = parent[key]
        if key is None:
            break
        others = [anything(rng) for _ in range(20)]
        alike = [x for x in others if isinstance(x, type(value))]
        if isinstance(value, str):
            alike += [damaged(rng, value), "float64", "gradient", "undecided"]
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = rng.choice(rng.choice([alike or others] * 3 + [others]))
    text = json.dumps(document)
    return damaged(rng, text) if rng.random() < 0.05 else text


def write(name, text):
    Path(name).write_bytes(text.encode(errors="surrogateescape"))


class Parsing(list):
    """A command's words, of which only the part that `parse` does is run."""

    def __init__(self, words, parse):
        super().__init__(words)
        self.parse = parse

    def outcome(self):
        try:
            with warnings.catch_warnings(action="ignore"):
                self.parse()
        except stablab.StablabError:
            return 2
        except (Exception, Hang):
            return traceback.format_exc()
        return 0


def of_flags(rng):
    template = rng.choice(COMMANDS)
    words = [word(rng, "target") if part == "{}" else part for part in template.split()]
    taken = inspect.signature(CALLBACKS[words[0]]).parameters
    keys = [k for k in FLAGS if k in taken and k != "cluster"]
    for key in rng.choices(keys, k=rng.randint(1, 3)):
        if key not in WORDS:
            words.append(rng.choice((FLAGS[key].flag or f"--{key.replace('_', '-')}").split("/")))
        else:
            words += [f"--{key.replace('_', '-')}", word(rng, key)]
    return [part for part in words if "\0" not in part]  # which no shell can pass


def of_studies(rng):
    keys = [
        k for k in ("name", "target", *declarations.STUDY.options, *CONTROL_KEYS) if k != "cluster"
    ]
    table = {"target": rng.choice([*TARGETS, TARGETS[:2]])}
    for key in rng.choices(keys, k=rng.randint(1, 3)):
        text = word(rng, key)
        name, named, rest = text.partition("=")
        table[key] = {name: rest} if named and name.isalpha() else text
        if key not in (*WORDS, "name", "target"):
            table[key] = rng.random() < 0.5
        if rng.random() < 0.2:
            table[key] = {"x": anything(rng)} if named else anything(rng)
    text = STUDY.rpartition("target")[0]
    text += "".join(f"{key} = {as_toml(value)}\n" for key, value in table.items())
    write("fuzzed.toml", damaged(rng, text) if rng.random() < 0.15 else text)
    return [rng.choice(["run", "check"]), "fuzzed.toml", *["--json"] * rng.randrange(2)]


@cache
def printed_by(command):
    code, out = run([*shlex.split(command), "--json"])
    assert code in (0, 1), command
    return out


def of_results(rng):
    sources = [
        f"sweep k.py:f {QUICK} --no-plot",
        f"sweep orthogonal:householder {QUICK} --no-plot --no-grad",
        f"compare softmax:naive softmax:stable {QUICK} --no-plot",
        "eval k.py:g --at x=[1,2] --at y=[3,4] --dtype float16",
        f"hunt k.py:f {QUICK}",
        f"fix k.py:f {QUICK}",
        f"explain k.py:f {QUICK}",
        f"sweep k.py:g {QUICK} --no-plot --shape x=3,3 --shape y=3,3",
        f"sweep k.py:f {QUICK} --no-plot --steps 4",
        f"scan one.py {QUICK} --jobs 1",
        "check s.toml",
        "audit model.py:build --dtype float16 --no-plot",
    ]
    write("fuzzed.json", edited(rng, printed_by(rng.choice(sources))))
    return ["report", "fuzzed.json", "--out", "out"]


def of_baselines(rng):
    write("fuzzed.json", edited(rng, Path("base.json").read_text()))
    return [
        *["check", "s.toml", "--baseline", "fuzzed.json"],
        *["--update-baseline"] * rng.randrange(2),
    ]


def of_tables(rng):
    pieces = (*NUMBERS, *ODD, *",;\t|\n\r. ", "sep=", '""', "\ufeff", "−", "1,000", "x")
    text = damaged(rng, rng.choice(TABLES), pieces)
    encoding = rng.choice(["utf-8"] * 4 + ["utf-16", "utf-8-sig", "cp1252", "utf-16-be"])
    Path("fuzzed.csv").write_bytes(text.encode(encoding, "replace"))
    file = "fuzzed.csv" + rng.choice(["", "", "", ":x", ":b", ":*"])
    sweep = f"sweep k.py:f --dtype float16 --no-plot --no-grad --data x={file}"
    return rng.choice([sweep, f"eval exp:direct --dtype float16 --no-grad --at x=@{file}"]).split()


def of_arrays(rng):
    pieces = [piece.encode(errors="replace") for piece in (*NUMBERS, *ODD, "<f2", "|O", "V2")]
    raw = Path(name := rng.choice(["x.npy", "x.npz", "x.safetensors"])).read_bytes()
    place = rng.randrange(len(raw))
    changed = (
        raw[:place] + rng.choice([rng.randbytes(1), rng.choice(pieces)[:1]]) + raw[place + 1 :]
    )
    Path(f"fuzzed-{name}").write_bytes(rng.choice([changed, changed, damaged(rng, raw, pieces)]))
    return f"eval exp:direct --dtype float16 --no-grad --at x=@fuzzed-{name}".split()


def mostly(rng, words, parse):
    """A whole command takes as long as a hundred parsers, so most cases stop after parsing."""
    return words if rng.random() < 0.03 else Parsing(words, parse)


def of_assumptions(rng):
    text = rng.choice(["{} > {}", "{} <= {}", "{} == {}", "{}"])
    text = at_times_damaged(
        rng, text.format(*(grown(rng, CONDITIONS, rng.randrange(4)) for _ in "ab"))
    )

    def parse():
        batch = {"x": np.array([[1.0, -2, 0], [6e4, 1e-7, 3]]), "y": np.ones((2, 3))}
        assumption = Assumption(text, dict.fromkeys(batch, Argument()), ["eps", "n"])
        assumption.holds(batch, FLOAT16, {"eps": 1e-3, "n": 9})

    return mostly(rng, [*f"sweep k.py:g {QUICK} --no-plot --assume".split(), text], parse)


def of_instances(rng):
    forms = ["Scale($)", "Scale(2, $)", "Scale(2, gain=$)", "Scale($).__call__"] * 4
    forms += ["Scale(*$)", "Scale(**$)", "Scale(2)($)", "f($)", "Scale(2).w($)", "Scale($, size=$)"]
    first, *rest = rng.choice(forms).split("$")
    text = first + "".join(grown(rng, LITERALS, rng.randrange(3)) + part for part in rest)
    target = f"k.py:{at_times_damaged(rng, text)}"
    words = ["sweep", target, *QUICK.split(), "--no-plot"]
    return mostly(rng, words, partial(find_targets, target))


def of_literals(rng):
    key = rng.choice(["at", "at", "set", "vary", "range", "shape", "cotangent", "domain", "steps"])
    name = rng.choice(["x", "x", "x", "x[0]", "x[a][1]", "length", "eps", "x[", "x[]", "x[-1]"])
    text = at_times_damaged(rng, grown(rng, LITERALS, rng.randrange(4)))
    value, flag = (
        (text, text) if key in ("cotangent", "steps") else ({name: text}, f"{name}={text}")
    )
    words = [*f"sweep k.py:f {QUICK} --no-plot".split(), f"--{key}={flag}"]
    return mostly(rng, words, lambda: resolve(Study.of("k.py:f", dtype="float16", **{key: value})))


def of_calls(rng):
    name = rng.choice(["f", "pick", "tree", "Scale"])
    own = rng.choice(sorted(Path("calls").glob(f"k.{name}.*")))
    shutil.rmtree("fuzzed", ignore_errors=True)
    (file := Path("fuzzed", own.name)).parent.mkdir()
    with safetensors.safe_open(own, "numpy") as stored:
        description = stored.metadata()["stablab"]
    arrays = safetensors.numpy.load_file(own)
    if rng.random() < 0.75:
        description = edited(rng, description)
    else:
        like = arrays[key := rng.choice(sorted(arrays))]
        values = rng.choice([np.nan, np.inf, -1e308, 5e-324, 0, -1, 2**62])
        with np.errstate(all="ignore"):
            filled = np.full(rng.choice([like.shape] * 4 + [(), (0,)]), values)
            arrays[key] = filled.astype(rng.choice([like.dtype, "f8", "f2", "u8", "?"]))
    raw = safetensors.numpy.save(arrays, {"stablab": description.encode(errors="replace").decode()})
    file.write_bytes(damaged(rng, raw, [b"\xff", b"{", b"9"]) if rng.random() < 0.05 else raw)
    words = f"sweep k.py:{name} {QUICK} --no-plot --calls fuzzed".split()
    return mostly(rng, words, lambda: resolve(Study.of(words[1], dtype="f16", calls="fuzzed")))


def of_hints(rng):
    """A function's annotations, docstring and example, as `scan` and the inference read them."""
    types = [at_times_damaged(rng, grown(rng, ANNOTATIONS, 2)) for _ in "xy"]
    prose = [" ".join(grown(rng, PROSE, 2) for _ in range(3)) for _ in "xy"]
    layout = rng.choice(
        ["Args:\n  x: {}\n  y ({}): a", "x : {}\ny, x : a\n  {}", ":param x: {}; Y: {}"]
    )
    example = "\n\n>>> a = {}\n>>> f(a, {})".format(*(grown(rng, EXAMPLES) for _ in "xy"))
    text = at_times_damaged(rng, layout.format(*prose) + example * rng.randrange(2))
    lines = [f"def f(x: {types[0]!r}, y: {types[1]!r}):", f"    {text!r}"]
    lines += [f"    if False: {at_times_damaged(rng, rng.choice(STATEMENTS), 0.1)}"]
    source = "\n".join(["import numpy as np", *lines, "    return np.exp(x) + y\n"])
    write(file := f"hinted{rng.randrange(10**9)}.py", source)

    def parse():
        (target,) = find_targets(f"{file}:f")
        hints_of(Signature(target))
        discover([file])
        if rng.random() < 0.2:
            resolve(Study.of(target.label, dtype="float16"))

    return mostly(rng, f"sweep {file}:f {QUICK} --no-plot".split(), parse)


COMMAND_READERS = {
    "flags": of_flags,
    "studies": of_studies,
    "results": of_results,
    "baselines": of_baselines,
    "csv": of_tables,
    "arrays": of_arrays,
}
PARSERS = {
    "assumptions": of_assumptions,
    "instances": of_instances,
    "literals": of_literals,
    "calls": of_calls,
    "hints": of_hints,
}
READERS = COMMAND_READERS | PARSERS


class Hang(KeyboardInterrupt):
    """Not an Exception, which stablab would take for the user's function's."""


def run(words):
    """The exit code, or else a traceback; and standard output, as a UTF-8 terminal takes it."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8")
    errors = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        mock.patch.dict(os.environ, {TRACEBACK_VARIABLE: "1"}),
    ):
        try:
            main(words)
        except SystemExit as stop:
            code = stop.code
    out.flush()
    errors.flush()
    if "Traceback (most recent call last)" in (said := errors.buffer.getvalue().decode()):
        code = said
    return code, out.buffer.getvalue().decode()


def prepare():
    for name, text in {"k.py": KERNELS, "model.py": MODEL, "s.toml": STUDY}.items():
        write(name, text)
    write("one.py", KERNELS.partition("def g")[0])
    write("t.csv", TABLES[0])
    np.save("x.npy", x := np.arange(6.0).reshape(2, 3))
    np.savez_compressed("x.npz", x=x)
    header = json.dumps({"x": {"dtype": "F64", "shape": [2, 3], "data_offsets": [0, 48]}}).encode()
    Path("x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + x.tobytes())
    own = runpy.run_path(str(Path("k.py").resolve()))
    with stablab.record(out="calls"):
        own["f"](x, eps=0.5), own["pick"](x[0], np.array([1])), own["Scale"](2, gain=3.0)(x)
        own["tree"]({"a": x, "b": x[0]}, [x], x > 1, scale=0.5)
    assert run(["check", "s.toml", "--baseline", "base.json", "--update-baseline"])[0] == 0


def outcomes(reader, numbers):
    """Each case's number, its command, and its exit code or its traceback."""

    def in_this_process(_, work, timeout=None, progress=None):  # a worker would hide a traceback
        return work(progress=progress)

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(Isolation, "call", in_this_process),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=folder),
    ):
        prepare()
        kept = {path: path.read_bytes() for path in map(Path, ("k.py", "base.json"))}
        for number in numbers:
            words = READERS[reader](random.Random(number))
            yield number, words, words.outcome() if isinstance(words, Parsing) else run(words)[0]
            for path, content in kept.items():
                path.write_bytes(content)


def fuzz():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--hang", type=float, default=HANG_SECONDS, help="CPU seconds for a case")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int)
    asked = parser.parse_args()

    def stop(*_):
        traceback.print_stack(file=sys.__stdout__, limit=6)
        raise Hang

    signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    numbers = itertools.islice(itertools.count(asked.first), asked.cases)
    codes, faults, started = Counter(), set(), time.monotonic()
    for number, words, code in outcomes(asked.reader, numbers):
        signal.setitimer(signal.ITIMER_PROF, asked.hang)
        codes[code if code in range(4) else "fault"] += 1
        places = [line for line in str(code).splitlines() if "/stablab/" in line]
        if code not in range(4) and (place := places[-1] if places else number) not in faults:
            faults.add(place)
            print(f"case {number}: {ascii(words)[:300]}", *places[-3:], sep="\n")
            print(ascii(str(code).splitlines()[-1])[:300], end="\n\n", flush=True)
        if time.monotonic() - started > asked.seconds:
            break
    took = f"{time.monotonic() - started:.0f} s, {time.process_time():.0f} s of CPU"
    print(f"{asked.reader}: {codes.total():,} cases in {took}; exit codes {dict(codes)}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(fuzz())
