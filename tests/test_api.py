"""The public surface, which programs written against a release rely on."""

import json

import numpy as np
import pytest

import stablab
from stablab.cli.app import app
from stablab.tested import note_untested

QUICK = {"dtype": "float16", "samples": 16}


def picky(x):
    if x.dtype.name == "float16":
        raise TypeError("no kernel")
    return x / 2


def test_the_public_names():
    functions = "evaluate sweep compare explain hunt fix audit keep_in_float32 assert_stable"
    functions += " scan record"
    assert set(stablab.__all__) == {
        *functions.split(),
        "Audit",
        "Result",
        "StablabError",
        "__version__",
    }
    assert all(getattr(stablab, name) for name in dir(stablab))


def test_the_commands_and_their_flags():
    function = "dtype at integer assume set reference framework device grad cotangent seed json"
    function += " domain calls timeout mode"
    search = f"{function} range shape data inputs samples reach budget out"
    sweep = f"{function} libraries range shape data inputs vary samples exhaustive jobs cluster"
    sweep += " reach steps"
    scan = "dtype device seed samples reach calls framework grad jobs cluster out save json"
    scan += " reference mode"
    gate = "timeout fail_on max_ulp max_ratio junit markdown"
    files = "out no_plot plot_format"
    released = {
        "scan": f"places {scan} {gate} baseline update_baseline",
        "record": "program module out only timeout",
        "list": "op json",
        "eval": f"target {function} libraries shape steps out",
        "sweep": f"target {sweep} timeout {files}",
        "compare": f"targets {sweep} {gate} fail_if_worse {files}",
        "explain": f"target {search} libraries",
        "hunt": f"target {search} libraries",
        "fix": f"target {search} write",
        "run": f"files {sweep} timeout {files}",
        "check": f"named {sweep} {gate} baseline update_baseline out",
        "report": "results out",
        "audit": f"factory dtype mode device seed timeout fail_on json {files}",
    }
    found = {c.name: set(c.callback.__signature__.parameters) for c in app.registered_commands}
    assert found == {name: set(words.split()) for name, words in released.items()}


def test_no_grad_is_a_keyword_as_it_is_a_flag():
    rows = stablab.sweep("exp:direct", no_grad=True, **QUICK).results
    assert [row.quantity for row in rows] == ["value"]
    with pytest.raises(stablab.StablabError, match="both grad and no_grad"):
        stablab.sweep("exp:direct", no_grad=True, grad=True)


def test_files_are_written_only_with_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stablab.sweep("exp:direct", **QUICK)
    assert not list(tmp_path.iterdir())
    result = stablab.sweep("exp:direct", out="a", **QUICK)
    stablab.compare("softplus", out=tmp_path / "b", no_plot=True, **QUICK)
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")}
    assert written == {"a/result.json", "a/float16.png", "b/result.json"}
    assert json.loads((tmp_path / "a/result.json").read_text()) == result.to_dict()


@pytest.mark.parametrize("name", ["sweep", "explain", "hunt", "fix"])
def test_a_refused_format_is_skipped_unless_it_was_asked_for(name):
    command, options = getattr(stablab, name), {"at": {"x": 3}, "grad": False}
    result = command(picky, **options)
    assert [row.dtype for row in result.results] == ["bfloat16", "float32", "float64"]
    assert result.notes[0].startswith("float16 is skipped")
    with pytest.raises(stablab.StablabError, match="does not run in float16"):
        command(picky, dtype="float16,float32", **options)


@pytest.mark.parametrize("name", ["evaluate", "explain", "hunt", "fix"])
def test_an_option_that_only_a_sweep_has_is_refused(name):
    with pytest.raises(stablab.StablabError, match="vary belongs to sweep"):
        getattr(stablab, name)("clip", vary={"hi": [1, 2]})


def test_one_note_covers_every_promoted_format():
    result = stablab.evaluate(lambda x: x.astype(np.float64), at={"x": 1}, grad=False)
    (note,) = result.notes
    assert note.endswith("float64, judged unrounded, for inputs in float16, bfloat16, float32")


def test_only_assert_stable_is_a_gate():
    pair = ["softplus:naive", "softplus:stable"]
    assert stablab.assert_stable(pair, fail_if_worse=True, **QUICK).verdict == "unstable"
    with pytest.raises(AssertionError, match="where softplus:stable is stable"):
        stablab.assert_stable(pair[::-1], fail_if_worse=True, **QUICK)
    with pytest.raises(stablab.StablabError, match="assert_stable"):
        stablab.compare(pair, fail_if_worse=True)


def test_a_saved_result_leaves_no_plot_of_an_earlier_one(tmp_path):
    for dtype in ("float16", "float32"):
        stablab.sweep("exp:direct", dtype=dtype, samples=16, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"result.json", "float32.png"}


def test_an_untested_library_is_noted_once(monkeypatch, caplog):
    monkeypatch.setattr(np, "__version__", "2.40.1")
    for _ in range(2):
        stablab.evaluate("exp:direct", at={"x": 1}, dtype="float16")
    assert caplog.messages == ["note: stablab is tested with numpy 2.4, and this is 2.40.1"]


def test_a_patch_release_or_a_build_of_a_tested_library_is_tested(caplog):
    note_untested({"numpy": "2.4.99", "torch": "2.13.0+cu130", "jax": "0.10.0", "scipy": "9.0"})
    assert caplog.messages == []
