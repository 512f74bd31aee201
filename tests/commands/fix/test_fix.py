"""`fix` from end to end. Fixed code is checked against hand-written mpmath or closed forms."""

import ast
import inspect
import json
import math
import os

import mpmath as mp
import numpy as np
import pytest
from checks import TESTS

import stablab
from stablab.cli import main
from stablab.commands.fix import moves
from stablab.commands.fix.comparison import Rewritten, beside, levels, regression
from stablab.commands.fix.patching import overwrite
from stablab.commands.fix.reading import Reading, Scope
from stablab.commands.fix.sampler import Sampler
from stablab.commands.fix.widening import Widening, widenings
from stablab.evaluation.evaluators import Evaluators
from stablab.evaluation.resolve import resolve
from stablab.evaluation.verdict import UNSTABLE
from stablab.formats import FLOAT64
from stablab.graph.patterns import Rule
from stablab.options.study import Study

BUGS = TESTS / "bugs"
CASES = {case["name"]: case for case in json.loads((BUGS / "cases.json").read_text())}
QUICK = {"samples": 256, "budget": 600}

USERS_FILE = '''"""Losses."""

import numpy as np

calls = []


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def log_cosh(x, scale=1.0):
    """Größe."""
    # a smooth absolute value
    x = x / scale
    stretched = np.cosh(x)
    return np.log(stretched)


def bce(logits, y):
    p = sigmoid(logits)
    return -(y * np.log(p) + (1 - y) * np.log(1 - p))


def cross_entropy(logits, labels):
    e = np.exp(logits)
    p = e / e.sum(axis=-1, keepdims=True)
    return -np.log(p[np.arange(len(labels)), labels])


def softplus(x):
    x = np.exp(2 * x)
    x += 1
    return np.log(x)


def double(x):
    return 2 * x


def near_a_pole(x):
    return np.arctanh(1 - x * x * np.tan(x) ** 2)


calls.append("the script ran")
'''


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "losses.py"
    path.write_text(USERS_FILE, encoding="utf-8")
    return path


def defined_by(result, name):
    space = {}
    exec(result.to_dict()["fix"]["source"], space)
    return space[name]


def command(capsys, *args):
    with pytest.raises(SystemExit) as stopped:
        main(["fix", *map(str, args), "--samples", "256"])
    return stopped.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("name", "widened"),
    [
        ("np_variance_moments", False),
        ("np_logsumexp_dominant", False),
        ("np_norm_tiny", False),
        ("np_softmax_entropy", False),
        ("np_column_sum", True),
        ("torch_focal_loss", False),
        ("torch_where_exp", False),
    ],
)
def test_a_reported_bug_is_mended_at_its_witness(name, widened):
    case = CASES[name]
    library = pytest.importorskip(case["framework"])
    study = {"dtype": case["dtype"], "range": case["ranges"], "shape": case["shapes"]}
    result = stablab.fix(f"{BUGS / name}.py:bad", **study, **QUICK | {"samples": 1024})
    fixed, (values,) = defined_by(result, "bad"), case["inputs"].values()
    if case["quantity"] == "gradient":
        x = library.tensor(values, dtype=getattr(library, case["dtype"]), requires_grad=True)
        (found,) = library.autograd.grad(fixed(x).sum(), x)
    else:
        found = fixed(np.array(values, case["dtype"]))
    assert str(found.dtype).endswith(case["dtype"])
    exact = [float(x) for x in case["exact"]]
    assert np.ravel(found.tolist()) == pytest.approx(
        exact, rel=32 * float(np.finfo(case["dtype"]).eps), abs=0
    )
    assert result.fix.widened == widened


def test_a_jax_gradient_is_mended_in_jax():
    jax = pytest.importorskip("jax")
    from jax.numpy import exp, log

    def softplus(x):
        return log(1 + exp(x))

    # JAX compiles anew for each format, and float16 cannot hold this range.
    result = stablab.fix(softplus, dtype="float32", range={"x": (1e5, 1e6)}, **QUICK)
    fixed = defined_by(result, "softplus")
    assert float(jax.grad(fixed)(200.0)) == 1
    assert float(fixed(-30.0)) == pytest.approx(math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("name", "ranges", "at", "exact"),
    [
        ("sqrt_step", {"x": (1, 1e15)}, [1e14], lambda x: mp.sqrt(x + 1) - mp.sqrt(x)),
        ("cotangent_gap", {"x": (-1, 1)}, [1e-9], lambda x: 1 / x - mp.cot(x)),
        (
            "quadratic_plus",
            {"a": (1, 10), "b": (-1e9, 1e9), "c": (-10, -1)},
            [2.0, 1e9, -3.0],
            lambda a, b, c: (mp.sqrt(b * b - 4 * a * c) - b) / (2 * a),
        ),
    ],
)
def test_a_textbook_cancellation_is_mended_in_float64(name, ranges, at, exact):
    target = f"{BUGS.parents[1] / 'benchmarks' / 'hamming.py'}:{name}"
    fixed = defined_by(stablab.fix(target, dtype="float64", range=ranges, **QUICK), name)
    with mp.workdps(60):
        expected = float(exact(*map(mp.mpf, at)))
    assert float(fixed(*map(np.float64, at))) == pytest.approx(expected, rel=1e-15, abs=0)


def test_the_module_is_complete_keeps_the_signature_and_runs_no_script(file):
    result = stablab.fix(f"{file}:log_cosh", dtype="float32", **QUICK)
    fixed = defined_by(result, "log_cosh")
    assert str(inspect.signature(fixed)) == "(x, scale=1.0)"
    assert "calls" not in result.fix.source
    assert "# a smooth absolute value" in result.fix.source
    found = fixed(np.full((2, 3), 3000, np.float32), scale=3.0)
    assert found == pytest.approx(np.full((2, 3), 1000 - math.log(2)))
    assert file.read_text(encoding="utf-8") == USERS_FILE


def test_a_rule_sees_through_a_helper(file):
    result = stablab.fix(f"{file}:bce", dtype="float32", range={"y": (0, 1)}, **QUICK)
    assert defined_by(result, "bce")(np.float32(-500), np.float32(1)) == 500


def test_the_log_reaches_through_indexing(file):
    study = {"shape": {"logits": (2, 8), "labels": 2}, "integer": "labels", "dtype": "float32"}
    fixed = defined_by(stablab.fix(f"{file}:cross_entropy", **study, **QUICK), "cross_entropy")
    assert list(fixed(np.float32([[900, 0], [0, 0], [0, 700]]), [1, 0, 0])) == pytest.approx(
        [900, math.log(2), 700]
    )


def test_a_name_that_is_assigned_again_is_seen_through(file):
    result = stablab.fix(f"{file}:softplus", dtype="float32", **QUICK)
    assert defined_by(result, "softplus")(np.float32(400)) == 800
    assert len(ast.parse(result.fix.source).body[-1].body) == 1


def test_code_for_python_numbers_is_fixed_with_math():
    def gap(x):
        return math.exp(x) - 1

    result = stablab.fix(gap, dtype="float64", range={"x": (-1, 1)}, **QUICK)
    assert result.fix.source == "import math\n\n\ndef gap(x):\n    return math.expm1(x)\n"


def test_rounded_constants_do_not_make_it_another_function():
    from scipy.special import erf

    def log_cdf(z):
        return np.log(0.5 * (1 + erf(z / math.sqrt(2))))

    result = stablab.fix(log_cdf, dtype="float32", range={"z": (-30, -20)}, budget=600, samples=32)
    with mp.workdps(30):
        assert defined_by(result, "log_cdf")(-25.0) == pytest.approx(float(mp.log(mp.ncdf(-25))))


def test_widening_leaves_indices_alone():
    def gaps(x):
        squares = x * x
        return (squares[:, None] - squares[None, :]) / 1000

    result = stablab.fix(gaps, dtype="float16", range={"x": (0, 1000)}, shape={"x": 2}, **QUICK)
    assert defined_by(result, "gaps")(np.float16([1000, 0])).tolist() == [[0, 1000], [-1000, 0]]


def test_a_rule_with_a_condition_is_right_on_both_sides_of_it():
    def growth(rate, years):
        return (1 + rate) ** years - 1

    ranges = {"rate": (0, 0.1), "years": (1, 30)}
    result = stablab.fix(growth, dtype="float32", range=ranges, **QUICK)
    rates, years = np.float32([[1e-9, -3, -1, np.inf, 0], [2, 3, 2, 0, np.inf]])
    found = defined_by(result, "growth")(rates, years)
    assert found == pytest.approx([2e-9, -9, -1, 0, 0], rel=1e-6, abs=0)
    # `**` took any library's arrays.
    assert result.fix.assumes == ["the arguments come from numpy; --framework names another"]


def test_a_fix_that_holds_only_for_some_settings_says_so():
    def floored(x, floor=2.0, sign=1.0):
        return sign * np.log(np.exp(x) + floor)

    result = stablab.fix(floored, dtype="float32", **QUICK)
    assert result.fix.assumes == ["floor > 0"]
    assert defined_by(result, "floored")(0.0, floor=np.array([1, 3])) == pytest.approx(
        np.log([2, 4])
    )


def test_a_function_that_is_widened_already_is_not_widened_twice():
    def gap(x):
        wide = x.astype(np.float32)
        return (np.cumsum(wide * wide * wide)[-1] - np.sum(wide) ** 3 / 4).astype(x.dtype)

    result = stablab.fix(gap, dtype="float32", range={"x": (1, 1000)}, shape={"x": 2}, **QUICK)
    assert [result.fix.source.count(word) for word in ("x.astype(np.float64)", "astype")] == [1, 2]
    assert "float32" not in result.fix.source


@pytest.mark.parametrize(
    ("wide", "back"),
    [
        ("x.astype(np.float32) if x.dtype == 'float16' else x", "x.dtype"),
        ("np.asanyarray(x, 'float32' if x.dtype == 'float16' else None)", "np.result_type(x, 1.0)"),
        ("np.asarray(x, np.promote_types(np.result_type(x, 1.0), np.float32))", "x.dtype"),
    ],
)
def test_widening_the_whole_replaces_the_widening_of_a_part(wide, back):
    text = f"def f(x):\n    wide_x = {wide}\n    return np.mean(wide_x * 3).astype({back}) - x\n"
    scope = Scope("numpy", {"np": "numpy"}, {}, frozenset(), frozenset())
    *_, whole = widenings(Reading(text, scope), (), Widening(FLOAT64))
    assert whole.text.splitlines()[1:] == [
        "    dtype = np.result_type(x, 1.0)",
        "    x = np.asanyarray(x, np.float64)",
        "    return (np.mean(x * 3) - x).astype(dtype)",
    ]


@pytest.mark.parametrize(
    ("after", "objection"),
    [
        ("expm1(a) * 1.000000001", "another function"),
        ("expm1(a) * (1 + (count(a) - 1) * 1e-9)", "another function on longer rows"),
        ("expm1(a) + where(0.5 < a, (a + 1e3) - 1e3 - a, 0)", "worse"),
        ("expm1(a) * ((tanh(a) + 1e6) / (tanh(a) + 1e6))", "float16 values worse"),
        ("2 * exp(a / 2) * sinh(a / 2)", "values worse beyond the ranges"),
        ("expm1(a) + 0 * a", "values worse beyond the ranges"),
        ("expm1(where(a < -2, -2, a))", "beyond the ranges"),
    ],
    ids=[
        *("not the same", "right at one shape", "worse in a region", "worse in a format"),
        *("worse when large", "worse at infinity", "another function when negative"),
    ],
)
def test_verification_refuses_a_planted_bad_rule(monkeypatch, after, objection):
    def gap(x):
        return np.exp(x) - 1

    planted = {"sub": [Rule("planted", "exp(a) - 1", after)]}
    monkeypatch.setattr(moves, "_BY_OP", moves.defaultdict(list, planted))
    monkeypatch.setattr(moves.guards, "PROCEDURES", {})
    monkeypatch.setattr("stablab.commands.fix.search.widenings", lambda *_: [])
    monkeypatch.setattr("stablab.commands.fix.general.formulas", lambda *_: [])
    monkeypatch.setattr(moves, "guarded", lambda tests, new, *_: new)  # a guard would mend it
    result = stablab.fix(gap, dtype="float32", range={"x": (-1, 1)}, **QUICK)
    assert result.fix is None
    assert objection in result.notes[0]


def test_textbook_cross_entropy_is_mended_down_to_the_gradient_of_its_targets():
    torch = pytest.importorskip("torch")

    def bce(logits, targets):
        p = torch.sigmoid(logits)
        return -(targets * torch.log(p) + (1 - targets) * torch.log(1 - p))

    ranges = {"logits": (-30, 30), "targets": (0, 1)}
    result = stablab.fix(bce, dtype="bfloat16", range=ranges, budget=600, samples=32)
    logits = torch.tensor([-30, -(2**-10), 0, 30], dtype=torch.bfloat16, requires_grad=True)
    targets = torch.tensor([1, 0, 1, 1], dtype=torch.bfloat16, requires_grad=True)
    loss = defined_by(result, "bce")(logits, targets)
    loss.sum().backward()
    tail = math.exp(-30)
    assert loss.tolist() == pytest.approx([30, math.log(2), math.log(2), tail], rel=0.01, abs=0)
    assert logits.grad.tolist() == pytest.approx([-1, 0.5, -0.5, -tail], rel=0.01, abs=0)
    assert targets.grad.tolist() == [30, 2**-10, 0, -30]


@pytest.mark.parametrize(("worse_at", "is_real"), [(1.0, False), (9.0, True)])
def test_a_pass_between_failures_is_luck_but_one_before_an_edge_is_not(worse_at, is_real):
    def old(x):  # fails from 0.5 to 2, but not near 1; and beyond 10
        return x / np.where((x > 0.5) & (x < 2) & (abs(x - 1) > 0.05) | (x > 10), 0, 1)

    evaluators = Evaluators(
        resolve(Study.of(old, dtype="float32", reference=lambda x: x * 1, grad=False))
    )
    evaluator = evaluators.main(evaluators.formats[0])
    new = Rewritten("new", lambda x: x * np.nan).on(evaluator)
    evaluation = beside(evaluator, [new])({"x": np.array([[worse_at]])})
    known = dict.fromkeys(levels(evaluation, 0), UNSTABLE)
    assert (regression(evaluation, known) is not None) == is_real


def test_a_geometric_mean_is_mended_for_rows_of_any_length():
    def geo_mean(a, axis=1):
        return np.prod(a, axis=axis) ** (1 / a.shape[axis])

    study = {"dtype": "float32", "range": {"a": (0, 1e4)}, "shape": {"a": (2, 8)}}
    fixed = defined_by(stablab.fix(geo_mean, **study, **QUICK), "geo_mean")
    assert fixed(np.tile([2500.0, 10000.0], (1, 50))) == pytest.approx([5000], rel=1e-13)


def test_a_spent_budget_draws_fewer_inputs_and_says_so(file):
    result = stablab.fix(f"{file}:softplus", dtype="float32", budget=1e-9)
    assert result.fix.fresh_inputs == 2048 // 8
    assert "--budget" in result.notes[-1]


def test_a_spent_budget_without_a_fix_suggests_fewer_formats(file, capsys):
    flags = ["--dtype", "float32,float64", "--range", "x=1e-9:0.5", "--budget", "1e-9"]
    code, out, _ = command(capsys, f"{file}:near_a_pole", *flags)
    assert code == 1
    assert "a larger --budget, or only the --dtype" in " ".join(out.split())


def test_the_report_has_a_diff_rules_and_figures_in_80_columns(file, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(file.parent)
    code, out, _ = command(capsys, "losses.py:softplus", "--dtype", "float16,float32")
    lines = out.splitlines()
    assert (code, lines[0]) == (0, "losses.py:softplus  fixed")
    assert "-    x += 1" in lines
    assert any(
        line.split()[:5] == ["float16", "value", "UNSTABLE", "inf", "stable"] for line in lines
    )
    assert any(line.startswith("Rules") for line in lines)
    assert max(map(len, lines)) <= 80


def test_write_edits_only_the_function_and_its_imports(file, capsys):
    file.write_bytes(USERS_FILE.replace("\n", "\r\n").encode())
    file.chmod(0o750)
    code, out, _ = command(capsys, f"{file}:log_cosh", "--dtype", "float32", "--write")
    assert code == 0 and f"Wrote {file}" in out.splitlines()
    head, _, rest = USERS_FILE.partition("    stretched = ")
    written = file.read_bytes().decode()
    assert written.startswith(head.replace("import", "import math\nimport").replace("\n", "\r\n"))
    assert written.endswith(rest[rest.index("\n\n\ndef bce") :].replace("\n", "\r\n"))
    assert file.stat().st_mode & 0o777 == 0o750
    assert {*os.listdir(file.parent)} == {file.name}
    assert stablab.sweep(f"{file}:log_cosh", dtype="float32", grad=False).verdict == "stable"


AWKWARD = """# coding: latin-1\r
import numpy as np\r
\f
def make():\r
    def softplus(x):\r
        '''Größe,
at the margin\r
        '''\r
# old = 3\r
        global last\r
        last = 2 * x; calls = 1\r
        unset = None if x is not None else never\r
        e = np.exp(last)  # may be huge\r
        one = 1; assert calls\r
        return np.log(\r
            one + e  # never zero\r
        )\r
    return softplus\r
    never = 0\r
softplus = make()"""


def test_write_loses_nothing_of_an_awkward_file(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.write_bytes(AWKWARD.encode("latin-1"))
    link.symlink_to(real)
    real.chmod(0o750)
    stablab.fix(f"{link}:softplus", dtype="float32", write=True, **QUICK)
    head = AWKWARD.partition("        e = ")[0]
    middle = [
        "# may be huge",
        "one = 1; assert calls",
        "# never zero",
        "return np.logaddexp(last, 0)",
    ]
    tail = AWKWARD[AWKWARD.index("    return softplus") :]
    expected = head + "".join(f"        {line}\r\n" for line in middle) + tail
    assert real.read_bytes().decode("latin-1") == expected
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o750


def test_an_assignment_to_a_global_is_never_pruned():
    text = "def f(x):\n    global last\n    last = x\n    spare = x\n    return x\n"
    reading = Reading(text, Scope("numpy", {}, {}, frozenset(), frozenset()))
    assert [ast.unparse(x) for x in reading.unused] == ["spare = x"]


def test_write_keeps_a_file_that_was_edited_meanwhile(file):
    with pytest.raises(stablab.StablabError, match="changed while"):
        overwrite({str(file): ("as it was read\n", "fixed\n")})
    assert file.read_text(encoding="utf-8") == USERS_FILE


def test_a_fix_that_leaves_the_worst_verdict_is_partial_and_says_what_next(tmp_path, capsys):
    path = tmp_path / "pair.py"
    body = "return np.exp(x) - 1, np.arcsinh(x + 1e-3) - np.arcsinh(x)"
    path.write_text(f"import numpy as np\ndef pair(x):\n    {body}\n")
    flags = ["--dtype", "float64", "--range", "x=1e-4:1", "--budget", "1e-9"]  # single steps only
    code, out, _ = command(capsys, f"{path}:pair", *flags)
    words = " ".join(out.split())
    assert code == 0
    assert "partly fixed" in words
    assert "Inaccurate float64 value 1, at x = " in words
    assert "`stablab hunt`" in words


def test_a_stable_function_is_left_alone(file, capsys):
    code, out, _ = command(capsys, f"{file}:double", "--dtype", "float32", "--write", "--json")
    document = json.loads(out)
    assert (code, document["command"], document["fix"]) == (0, "fix", None)
    assert file.read_text(encoding="utf-8") == USERS_FILE


def test_with_no_fix_it_exits_1_and_gives_the_safe_range(file, capsys):
    study = [f"{file}:near_a_pole", "--dtype", "float64", "--range", "x=1e-9:0.5"]
    study += ["--budget", "2"]  # all of which it spends
    code, out, _ = command(capsys, *study, "--json")
    document = json.loads(out)
    assert (code, document["fix"]) == (1, None)
    assert 1e-4 < document["results"][0]["safe_range"]["x"][-1][0] < 0.1
    code, out, _ = command(capsys, *study)
    assert code == 1
    assert "no verified fix" in out
    assert "keep the inputs in the safe range below" in out
    assert "Safe range" in out


def test_other_commands_have_no_fix_key(file):
    assert "fix" not in stablab.evaluate(f"{file}:double", at={"x": 1}).to_dict()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["softplus:naive", "--write"], "catalogue"),
        (["softplus"], "one function"),
        (["numpy:tanh", "--write"], "belongs to a library"),
        (["softplus:naive", "--budget", "soon"], "budget"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(capsys, args, cause):
    code, _, error = command(capsys, *args)
    assert code == 2
    assert cause in error


@pytest.mark.parametrize("grad", [False, True])
def test_a_truth_that_needs_mpmath_gets_fewer_inputs_and_bits(grad):
    def discounted(x, rate):  # the first rate cancels, and an exact 0 needs many bits
        total = np.cumsum(rate)
        return np.exp(-total) * np.cumsum(x * np.exp(total))

    study = Study.of(discounted, dtype="float32", range={"rate": (0, 1)}, grad=grad)
    with np.errstate(all="ignore"):
        sampler = Sampler.within(Evaluators(resolve(study)), seconds=10)
    assert (sampler.affordable < 1 / 8) == (sampler.study.budget.most_bits < 2**14) == grad
