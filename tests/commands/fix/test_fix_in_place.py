"""`fix` edits the function that is at fault, wherever the target reaches it."""

import ast
import math
import sys
from textwrap import dedent

import numpy as np
import pytest

import stablab
from stablab.commands.fix import patching
from stablab.commands.fix.editing import Edit, apply
from stablab.commands.fix.equivalence import Equivalence
from stablab.commands.fix.layout import restored
from stablab.commands.fix.moves import moves
from stablab.commands.fix.others import OtherCallers
from stablab.commands.fix.source import Source
from stablab.commands.fix.tidying import tidied
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.options.study import Study

GAP, MENDED = "np.exp(x) - 1", "np.expm1(x)"
TINY = 1e-20  # at which the one is 0, and the other is right


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the modules of a package `lib`, each of which imports NumPy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "lib").mkdir()
    (folder / "__init__.py").touch()

    def write(**modules):
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(f"import numpy as np\n{dedent(text)}\n")
        return folder

    yield write
    for name in [x for x in sys.modules if x.partition(".")[0] == "lib"]:
        del sys.modules[name]


def studied(target, **options):
    evaluators = Evaluators(resolve(Study.of(target, dtype="float64", **options)))
    return evaluators, Source(evaluators.main(evaluators.formats[0]).functions[0])


def rewritten(source, rule):
    steps = (x for reading in source.readings(source.text) for x in moves(reading, ()))
    return next(x.text for x in steps if x.rule == rule)


SHAPES = {
    "method": """
        class Model:
            def _gap(self, x):
                return GAP
            def __call__(self, x):
                return self._gap(x)
        f = Model()""",
    "base class": """
        class Base:
            def step(self, x):
                return GAP
        class Model(Base):
            def step(self, x):
                return super().step(x)
        f = Model().step""",
    "property": """
        import dataclasses
        @dataclasses.dataclass(frozen=True, slots=True)
        class Rate:
            x: object
            @property
            def gap(self):
                x = self.x
                return GAP
        def f(x):
            return Rate(x).gap""",
    "static method": """
        class Model:
            @staticmethod
            def gap(x):
                return GAP
        def f(x):
            return Model.gap(x)""",
    "closure": """
        def make(scale):
            def gap(x):
                return scale * (GAP)
            return gap
        f = make(1.0)""",
    "nested function": """
        def f(x):
            def gap(x):
                return GAP
            return gap(x)""",
    "comprehension": """
        def f(row):
            return sum([GAP for x in (row, 0 * row)])""",
    "lambda": """
        def f(row):
            return (lambda x: GAP)(row)""",
    "loop": """
        def f(x):
            total = 0
            for _ in range(1):
                grown = np.exp(x)
                total = total + (grown - 1)
            return total""",
    "decorator and table": """
        import functools
        def logged(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(*args)
            return wrapper
        @logged
        def gap(x):
            return GAP
        TABLE = {"gap": functools.partial(gap)}
        def f(x):
            return TABLE["gap"](x)""",
    "imported helper": """
        from .other import gap as growth
        def f(x):
            return growth(x)""",
    "imported module": """
        from . import other
        ONE = 2
        def f(x):
            return other.gap(x) * ONE / 2""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_candidate_runs_through_the_target_and_leaves_it_alone(project, shape):
    other = f"ONE = 1\ndef gap(x):\n    return ONE * ({GAP})"
    project(main=SHAPES[shape].replace("GAP", GAP), other=other)
    _, source = studied("lib.main:f")
    text = rewritten(source, "expm1")
    assert MENDED in text and "np.exp(" not in text
    assert source.load(text)(np.float64(TINY)) == TINY
    assert sys.modules["lib.main"].f(np.float64(TINY)) == 0
    module = source.module(text)
    exec(module, space := {"__name__": __name__})
    assert space["f"](np.float64(TINY)) == TINY
    assert "lib" not in module


def test_a_jitted_helper_is_not_answered_from_the_originals_cache(project):
    jax = pytest.importorskip("jax")
    text = "import jax\n@jax.jit\ndef gap(x):\n    return jax.numpy.exp(x) - 1\ndef f(x):\n"
    project(main=text + "    return jax.numpy.asarray(gap(x))")
    _, source = studied("lib.main:f", grad=False)
    x = jax.numpy.float32(TINY)
    assert sys.modules["lib.main"].f(x) == 0
    assert source.load(rewritten(source, "expm1"))(x) == x


def test_an_instance_keeps_its_weights_and_its_attributes_are_settings(project):
    torch = pytest.importorskip("torch")
    project(
        main="""
        import torch
        class Floor(torch.nn.Module):
            def __init__(self, floor):
                super().__init__()
                self.floor, self.weight = floor, torch.nn.Parameter(torch.rand(()))
            def forward(self, x):
                return self.weight * torch.log(torch.exp(x) + self.floor)"""
    )
    evaluators, source = studied("lib.main:Floor(2.0)", grad=False)
    step = next(x for x in moves(source.entry(source.text), ()) if x.rule == "logaddexp")
    assert step.assumes == ("self.floor > 0",)
    original, x = source.target.function, torch.tensor([0.0, 500.0])
    expected = [original.weight.item() * y for y in (math.log(3), 500)]
    assert source.load(step.text)(x).tolist() == pytest.approx(expected)
    assert original(x)[1] == math.inf
    equivalence = Equivalence(evaluators, source.readings(source.text))
    special = source.load(source.text.replace("+ self.floor", "+ 2"))
    assert [*equivalence.attributes_that_matter(special)] == [("self.floor", 0.0)]


def test_a_helper_is_read_through_and_its_call_is_kept(project):
    project(main="def mean(v, axis=-1):\n    return v.sum(axis) / 8\ndef f(x):\n    return mean(x)")
    _, source = studied("lib.main:f")
    reading = source.entry(source.text)
    (site,), x = reading.returns, reading.arguments["x"]
    assert (site.term.op, site.term.args[0].axis.along) == ("div", "-1")
    new = reading.make.substitute(site.term, {x: reading.make("exp", x)})
    assert "return mean(np.exp(x))" in apply(reading, Edit({site: new}))


def test_a_helper_in_another_file_is_fixed_there(project):
    main = "from .other import gap\ndef f(x):\n    return 2 * gap(x)"
    folder = project(main=main, other=f"def gap(x):\n    return {GAP}  # may be tiny")
    study = {"dtype": "float32", "range": {"x": (-1, 1)}, "samples": 64, "budget": 600}
    result = stablab.fix("lib.main:f", write=True, **study)
    assert (folder / "other.py").read_text().endswith(f"    return {MENDED}  # may be tiny\n")
    assert (folder / "main.py").read_text() == f"import numpy as np\n{main}\n"
    assert result.fix.diff.startswith("--- lib/other.py")
    assert result.notes[-1].endswith("in gap too")


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_edit_that_suits_only_the_target_is_refused(project):
    project(main="def size(x):\n    return np.abs(x)\ndef f(x):\n    return size(x * x)")
    evaluators, source = studied("lib.main:f")
    others = OtherCallers(source, evaluators)
    assert others.objection(source.text.replace("np.abs(x)", "x * 1")).startswith("in size, it")
    assert not others.objection(source.text.replace("np.abs(x)", "np.maximum(x, -x)"))


def test_a_helpers_setting_that_the_edit_fixes_is_named(project):
    project(main="def power(x, n):\n    return x**n\ndef f(x):\n    return power(x, 2)")
    evaluators, source = studied("lib.main:f")
    found = OtherCallers(source, evaluators).settings_that_matter(source.text.replace("**n", "**2"))
    assert [*found] == [("power's n", 0)]


def test_a_recorded_caller_is_asked_too(project, tmp_path):
    other = "from .main import f\ndef cubed(x):\n    return f(x, 3)"
    project(main="def f(x, n=2):\n    return x**n", other=other)
    with stablab.record(out=tmp_path / "calls"):
        from lib.other import cubed, f

        f(np.arange(1.0, 9.0)), cubed(np.arange(1.0, 9.0))
    evaluators, source = studied("lib.main:f", calls=tmp_path / "calls", set={"n": 2})
    objection = OtherCallers(source, evaluators).objection(source.text.replace("x**n", "x * x"))
    assert objection.startswith("in cubed, it")


@pytest.mark.parametrize("trouble", ["changed", "full"])
def test_two_files_are_written_or_neither(tmp_path, monkeypatch, trouble):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    first.write_text("old\n")
    second.write_text("other\n" if trouble == "changed" else "old\n")
    write = patching.write_atomically

    def failing(path, content):
        if path == second:
            raise stablab.StablabError("No space left")
        write(path, content)

    monkeypatch.setattr(patching, "write_atomically", failing)
    with pytest.raises(stablab.StablabError, match=r"changed while|No space"):
        patching.overwrite({str(x): ("old\n", "new\n") for x in (first, second)})
    assert first.read_text() == "old\n"


def test_what_is_kept_has_its_own_spelling_and_long_lines_are_broken():
    old = "def f(x, y):\n    return np.log(1 + g(x**2,y , 1e3, mode='a'))  # why\n"
    new = "def f(x, y):\n    return np.log1p(g(x ** 2, y, 1000.0, mode='a')) * y ** 3  # why\n"
    assert restored(old, new, 88).endswith("np.log1p(g(x**2,y , 1e3, mode='a')) * y**3  # why\n")
    narrow = restored(old, new, 48)
    assert max(map(len, narrow.splitlines())) <= 48
    assert ast.dump(ast.parse(narrow)) == ast.dump(ast.parse(new))


def test_an_idle_cast_goes_with_its_temporary_and_a_needed_one_stays():
    old = "def f(x, y):\n    return x * y\n"
    lines = ["wide_x = x.astype(float)", "wide_y = y.astype(float)", "return wide_x * wide_y"]
    new = "def f(x, y):\n" + "".join(f"    {line}\n" for line in lines)

    def is_unchanged(text):
        exec(text, space := {})
        return float(space["f"](np.float16(1000), np.float16(1000))) == 1e6

    with np.errstate(over="ignore"):
        assert tidied(old, new, is_unchanged) == "def f(x, y):\n    return x * y.astype(float)\n"


def test_a_constant_that_python_rounded_is_exact_and_nothing_more_is_excused():
    def shifted(x, n=3):
        return np.log(x + n) - math.log(n)

    evaluators, source = studied(shifted, range={"x": (0, 1)})
    equivalence = Equivalence(evaluators, source.readings(source.text))
    known = {"x": np.array([[0.0], [TINY]])}
    assert equivalence.difference(lambda x, n=3: np.log1p(x / n), known) is None
    assert equivalence.difference(lambda x, n=3: np.log1p(x / n) + 1e-18, known)
