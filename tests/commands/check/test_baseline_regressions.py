"""A baseline guards every input that passed, and the gate excuses no NaN in silence."""

import json
from pathlib import Path

import pytest
from gate_runs import CHECK, SOFTPLUS, become, edited, recorded_rows, rulings, write_kernels

FILE = Path("b.json")


def test_a_new_failure_is_not_known(check):
    check("naive", "--update-baseline")
    code, out, _ = check("naive", "--dtype float16,float32")
    assert code == 1 and "k.py:f float32 value: unstable, and not in the baseline" in out
    assert check("naive", "k.py:f other.py:f --baseline b.json --dtype float16")[0] == 2
    write_kernels("other.py", f=SOFTPLUS["naive"])
    assert check("naive", "other.py:f --baseline b.json --dtype float16 --samples 64")[0] == 1


@pytest.mark.parametrize("seed", range(3))
def test_inputs_that_pass_by_luck_are_not_recorded(check, seed):
    """This variance is right on most constant rows, and far from 0 on the others."""
    flags = f"--dtype float32 --shape x=6 --range x=1e3:1e4 --no-grad --seed {seed}"
    check("np.sum(x * x / 6) - np.sum(x / 6) ** 2", f"{flags} --update-baseline")
    assert check("np.mean(x * x) - np.mean(x) ** 2", flags)[0] == 0
    assert check("np.mean((x + 1e6) ** 2) - np.mean(x + 1e6) ** 2", flags)[0] == 1


def test_a_baseline_never_excuses_what_cannot_be_judged(check):
    check("naive", "--update-baseline")
    rows = recorded_rows()
    assert [check("undefined", flags)[0] for flags in ("", "--update-baseline", "")] == [1, 3, 1]
    assert check("missing(x)", "--update-baseline")[0] == 2
    assert recorded_rows() == rows


def test_a_regression_outside_a_narrower_range_is_not_replayed(check):
    check("naive", "--update-baseline --no-grad")
    code, out, _ = check("earlier", "--range x=-5:5 --no-grad --json")
    assert (code, rulings(out)[0]["status"]) == (0, "improved")
    assert "no longer fit" in json.loads(out)["notes"][0]


def test_a_missed_witness_is_no_improvement_and_a_lucky_seed_no_regression(check):
    def needle(flags):
        body = "np.where(x == 77, x * 1000 / 1000, x)"
        return rulings(check(body, f"--no-grad --range x=76:78 --json {flags}")[1])

    blind = next(
        flags
        for flags in (f"--samples 1 --seed {seed}" for seed in range(30))
        if not needle(f"{flags} --update-baseline")
    )
    assert needle("--samples 512")[0]["status"] == "warning"
    needle("--samples 512 --update-baseline")
    assert needle(f"{blind} --update-baseline")[0]["status"] == "known"
    assert recorded_rows()["k.py:f float16 value"]["witnesses"] == [{"x": "77"}]


def test_a_failure_that_needs_a_long_row_is_recorded_and_replayed(check):
    """A running sum of ones stalls at 256 in bfloat16. Eight samples hold no long row."""
    flags = "--dtype bfloat16 --range x=1:1 --no-grad --json"
    check("np.cumsum(x)[-1]", f"{flags} --samples 200 --update-baseline")
    (witness,) = recorded_rows()["k.py:f bfloat16 value"]["witnesses"]
    assert int(witness["row length"]) > 256
    for body, status in (("np.cumsum(x)[-1]", "known"), ("x[0] * len(x)", "improved")):
        assert rulings(check(body, f"{flags} --samples 8")[1])[0]["status"] == status


def test_every_value_of_a_varied_setting_is_guarded(check):
    """The first overflows from 11.1 when k is 1, the second from 2.8; neither when k is 0.1."""

    def checked(body, flags=""):
        Path("v.py").write_text(
            f"import numpy as np\ndef f(x, k=1): return np.log1p(np.exp({body}))"
        )
        study = "v.py:f --dtype float16 --samples 256 --vary k=0.1,1 --range x=0:20 --no-grad"
        return check("x", f"{study} --baseline b.json {flags}")[0]

    checked("x * k", "--update-baseline")
    (row,) = json.loads(FILE.read_text())["studies"]["v.py:f"]["rows"].values()
    assert row["witnesses"][0]["set k"] == "1"
    assert [checked(body) for body in ("k * x", "4 * x * k * k", "x * max(k, 1)")] == [0, 1, 1]


@pytest.mark.parametrize("name", ["entropy", "acos", "root", "sinc", "softplus"])
def test_dropping_a_guard_fails(run, name):
    outputs = "--junit j.xml --markdown m.md"
    code, out, _ = edited(run, f"guarded.py:{name}", f"unguarded.py:{name}", later=outputs)
    assert code == 1 and "computed nan" in out
    assert "<failure" in Path("j.xml").read_text() and "failed" in Path("m.md").read_text()


@pytest.mark.parametrize(
    "before, after, words",
    [
        ("np.log(np.abs(x) + 1e-3)", "np.log(np.abs(x))", "log(0) gives -inf"),
        ("1 / (x * x + 0.5)", "1 / (x * x)", "infinite at an input that passed"),
        ("np.exp(np.clip(x, -8, 8))", "np.exp(x)", "OUT OF RANGE"),
        ("np.abs(x)", "np.where(x < -5, np.nan, np.abs(x))", "NaN at an input that passed"),
        ("np.sign(x - 3.3)", "np.sign(x - 3.3) * (x - 2.5) / np.abs(x - 2.5)", "unlike the base"),
    ],
)
def test_a_finite_result_that_is_lost_fails(run, before, after, words):
    code, out, _ = edited(run, before, after)
    assert code == 1 and words in " ".join(out.split())


def test_a_new_raise_fails_unless_it_is_assumed_away(run):
    Path("strict.py").write_text(
        "import numpy as np\ndef root(x):\n"
        "    if np.any(x < 0): raise ValueError('negative')\n    return np.sqrt(x)\n"
    )
    code, out, _ = edited(run, "guarded.py:root", "strict.py:root")
    assert code == 1 and "raises at an input that passed" in " ".join(out.split())
    assert run(f"{CHECK} --dtype float32 --samples 256 --assume 'x >= 0'")[0] == 0


def test_a_programming_error_is_never_known(run):
    become("unguarded.py:softplus")
    flags = "--dtype float32 --samples 64"
    assert [run(f"{CHECK} {flags} {more}")[0] for more in ("--update-baseline", "")] == [1, 1]
    assert run(f"compare k.py:f k.py:softplus --fail-if-worse --no-plot {flags}")[0] == 1


@pytest.mark.parametrize("target", ["sinc", "entropy --range x=0:1"])
def test_a_singularity_fails_with_no_baseline(run, target):
    code, out, _ = run(f"check unguarded.py:{target} --dtype float32 --samples 64 --json")
    row = rulings(out)[0]["row"]
    assert (code, row["verdict"], row["kinds"][0]) == (1, "unstable", "singularity")
    assert row["witness"]["inputs"] == {"x": 0}


def test_undefined_points_fail_where_stated_until_assumed_away_or_recorded(run):
    check = "check unguarded.py:acos --dtype float32 --samples 256"
    stated = f"{check} --range x=-2:2"
    code, out, _ = run(stated)
    assert code == 1 and "--assume" in out
    assert [run(check)[0], run(f"{stated} --assume 'abs(x) <= 1'")[0]] == [0, 0]
    run(f"{check} --baseline b.json --update-baseline")
    steps = ("", "--update-baseline", "")
    assert [run(f"{stated} --baseline b.json {step}")[0] for step in steps] == [1, 0, 0]


def test_every_kind_of_output_shows_the_share(run, monkeypatch):
    Path("x.csv").write_text("x\n0.5\n-0.25\n2.5\n0.75\n")
    flags, share = "--dtype float32 --data x=x.csv", "ndefined at 25% of inputs"
    for command in ("sweep", "hunt --budget 1", "explain --budget 1", "fix --budget 1"):
        assert share in run(f"{command} unguarded.py:acos {flags}")[1], command
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    out = run(f"check unguarded.py:acos {flags} --junit j.xml --markdown m.md")[1]
    assert (
        share in out.partition("::error")[0]
        and share.replace("%", "%25") in out.partition("::error")[2]
    )
    Path("s.toml").write_text(
        '[[study]]\ntarget = "unguarded.py:acos"\ndtype = "f32"\ndata = {x = "x.csv"}\n'
    )
    run("run s.toml --out all --no-plot")
    run("report all")
    assert all(share in Path(name).read_text() for name in ("j.xml", "m.md", "all/index.html"))
    assert "25% undefined" in Path("all/README.md").read_text()


def test_a_known_failure_is_guarded_at_every_input_that_passed(run):
    code, out, _ = edited(
        run, "softplus.py:naive", "softplus.py:naive_with_hole", "--dtype float16", "--json"
    )
    assert code == 1 and 2 < rulings(out)[0]["row"]["witness"]["inputs"]["x"] < 3


@pytest.mark.parametrize("before", ["guarded.py:softplus", "np.logaddexp(x, 0) * x / x"])
def test_more_samples_do_not_turn_a_failure_of_changed_code_into_a_warning(run, before):
    window = "softplus.py:sound_with_window"
    assert edited(run, before, window, later="--samples 100000")[0] == 1


def test_more_samples_do_not_turn_unchanged_code_red(run):
    window = "softplus.py:sound_with_window"
    code, out, _ = edited(run, window, window, later="--samples 100000")
    assert code == 0 and "older fault" in " ".join(out.split())
    source = Path("k.py").read_text()
    renamed = source.replace("y = np", "# sound\n    out = np").replace("* y, y", "* out, out")
    Path("k.py").write_text(renamed)
    assert renamed != source and run(f"{CHECK} --dtype float32 --samples 100000")[0] == 0


def test_a_renamed_argument_keeps_its_rows(run):
    flags = "--dtype float16 --samples 256 --grad"
    become("softplus.py:naive")
    run(f"{CHECK} {flags} --range x=-20:20 --update-baseline")
    for power, code in ((1, 0), (2, 1)):
        body = f"np.log1p(np.exp(logits * {power}) ** (1 / {power}))"
        Path("k.py").write_text(f"import numpy as np\ndef f(logits):\n    return {body}\n")
        assert run(f"{CHECK} {flags} --range logits=-20:20")[0] == code


def test_a_new_cast_to_float32_is_worse_in_float64(run):
    cast = "np.tanh(x.astype(np.float32)).astype(x.dtype)"
    code, out, _ = edited(run, "np.tanh(x)", cast, "--dtype float64 --samples 64")
    assert code == 1 and "computes in float32" in " ".join(out.split())
    write_kernels(old="np.tanh(x)", new=cast)
    compare = "compare k.py:old k.py:new --fail-if-worse --dtype float64 --samples 64 --no-plot"
    assert run(compare)[0] == 1


def test_changed_data_and_changed_code_together_are_not_green(run):
    flags = "--dtype float16 --data x=x.csv"
    Path("x.csv").write_text("x\n1.5\n12.5\n")
    become("softplus.py:naive")
    run(f"{CHECK} {flags} --update-baseline")
    Path("x.csv").write_text("x\n2.5\n12.5\n")
    assert run(f"{CHECK} {flags}")[0] == 0
    become("softplus.py:naive_with_hole")
    assert run(f"{CHECK} {flags}")[0] in (1, 3)


@pytest.mark.parametrize(
    "flags",
    [
        "--exhaustive --range x=1:30",
        "--vary length=4,16",
        "--vary k=0.5,3",
        "--assume 'x < 15' --range x=full",
        "--shape x=scalar",
        "--inputs k.py:draw",
        "--reference k.py:f --set k=2 --grad --range x=0:10",
    ],
)
def test_a_baselines_inputs_are_drawn_again_for_changed_code(run, flags):
    def write(body):
        total = ".sum()" if "length" in flags else ""
        Path("k.py").write_text(
            f"import numpy as np\ndef f(x, k=1): return ({body}){total}\n"
            "def draw(rng): return {'x': rng.normal(size=3) * 8}"
        )

    flags = f"{CHECK} --dtype float16 {flags}" + " --samples 192" * ("exhaustive" not in flags)
    write("np.log1p(np.exp(k * x))")
    run(f"{flags} --update-baseline")
    write("np.log1p(np.exp(k * np.minimum(x, 60000)))")
    code, out, _ = run(f"{flags} --json")
    assert code == 0 and not any("replayed" in note for note in json.loads(out)["notes"])
    write("np.log1p(np.exp(k * x) * 1024 / 1024)")
    assert run(flags)[0] == 1


def test_a_reordering_that_flushes_other_steps_is_not_worse(run):
    pytest.importorskip("jax")

    def check(body, flags=""):
        Path("k.py").write_text(f"import jax.numpy as jnp\ndef f(x): return {body}")
        return run(f"{CHECK} --dtype float32 --range x=1e-37:1e-30 --samples 64 --no-grad {flags}")[
            0
        ]

    check("jnp.multiply(x, 64) / 64", "--update-baseline")
    assert [check(f"jnp.divide(x, {n}) * {n}") for n in (64, 2.0**24)] == [0, 1]


def test_a_mask_that_is_all_off_meets_zeros(run):
    def check(body, flags=""):
        Path("k.py").write_text(f"def f(p, on): return {body}")
        study = "--dtype float32 --range p=0:1 --integer on --range on=0:1 --samples 64 --no-grad"
        return run(f"{CHECK} {study} {flags}")[0]

    check("1 / (p.sum() + on.sum() + 1e-30)", "--update-baseline")
    assert check("1 / (p.sum() + on.sum())") == 1


@pytest.mark.parametrize(
    "then, now, codes",
    [(1, 1, {3: 0, 5: 0, 6: 1}), (4, 4, {4: 0, 5: 1}), (1, 4, {4: 0, 5: 1})],
    ids=["known until it doubles", "kept at the update", "raised since"],
)
def test_an_error_of_three_ulps_against_a_limit(check, then, now, codes):
    # Against x itself, at 1: each 2^-10 is an ulp.
    flags = "--at x=1 --reference r.py:f --no-grad --max-ulp"
    write_kernels("r.py", f="x * 1")
    assert check("x + 3 / 1024", f"{flags} {then} --update-baseline")[0] == 0
    assert {n: check(f"x + {n} / 1024", f"{flags} {now}")[0] for n in codes} == codes
