"""What the page leads with, and what it puts together. The results are stored ones, changed."""

import shutil
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from checks import TESTS
from msgspec import UNSET
from msgspec.structs import replace

from stablab.ops import CATALOGUE
from stablab.report import files, page, scan_files, titles
from stablab.report.findings import findings
from stablab.report.stable_form import StableForm
from stablab.results.gate import CheckResult, Gate, GatedStudy
from stablab.results.result import ArgumentInfo, NoFix, Offer, SettingInfo, Skipped, combine_studies
from stablab.results.rows import Region
from stablab.storage import as_json

RELEASED = TESTS / "released/e7c34a7"
HUNT, FIX, CHECK = (files.load(RELEASED / "results" / name) for name in ("hunt", "fix", "check"))
OVERFLOW = HUNT.results[0]  # of kernels.py:softplus in float16, on line 5


@pytest.fixture(autouse=True)
def away_from_the_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(target="kernels.py:softplus", line=5, **changes):
    blame = [replace(OVERFLOW.blame[0], line=line)]
    own = {"target": target, "blame": blame, "reach": "plausible", "safe_range": UNSET}
    return replace(OVERFLOW, **own | changes)


def result(*rows, **changes):
    return replace(HUNT, **{"command": "sweep", "results": list(rows), **changes})


def read(*results):
    return BeautifulSoup(page.render(results), "html.parser")


def groups(seen):
    return {x["id"]: [name.text for name in x.select(".title b")] for x in seen.select(".group")}


def test_findings_come_by_reach_and_the_rest_is_folded_away():
    seen = read(
        result(row("softplus:naive", reach="typical"), row("a.py:far", 1, reach="extreme")),
        result(row("a.py:drifts", 2), row("a.py:near", 3, reach="typical")),
        result(row("softplus:torch"), row("a.py:digits", 4, verdict="inaccurate")),
        result(row("a.py:simulated", 6, simulated=True)),
    )
    assert list(groups(seen).items()) == [
        ("typical", ["near"]),
        ("plausible", ["drifts", "softplus:torch"]),
        ("extreme", ["far"]),
        ("warning", ["simulated", "digits"]),
        ("textbook", ["softplus:naive"]),
    ]
    assert seen.h1.text == "3 findings to act on"
    assert [x["id"] for x in seen.select(".group[open]")] == ["typical", "plausible"]
    assert "fix a.py:simulated --dtype float16 --grad" in seen.select_one("#warning").text
    assert "use softplus:stable" in seen.select_one("#textbook").text


def test_the_page_and_the_terminal_have_the_same_findings():
    scan = result(row("a:f", 1), row("a:caller", 1), row("a:f", 2, dtype="float32"), command="scan")
    shown = [x.text for x in read(scan).select(".finding .place")]
    assert shown == [x.place for x in findings(scan)] == ["kernels.py:2", "kernels.py:1"]


def test_every_commands_evidence_and_the_fix_join_one_finding():
    explained = files.load(RELEASED / "results/explain")
    [found] = read(HUNT, explained, FIX).select(".finding")
    assert found.select_one(".source mark").text == "np.exp(x)"
    assert "logaddexp" in found.select_one(".diff .added").text
    assert all(
        words in found.text for words in ("fix found", "x ≤ 11.086", "Each step", "Verified")
    )
    assert "stablab fix kernels" not in found.text


def test_a_fix_does_not_stand_for_formats_or_settings_that_it_was_not_made_for():
    [found] = read(result(row(), row(dtype="float32")), FIX).select(".finding")
    assert "fix found for float16" in found.summary.text
    assert "stablab fix kernels.py:softplus --dtype float16,float32" in found.text
    other = row(reach="typical", witness=replace(OVERFLOW.witness, settings={"beta": 2}))
    [found] = read(result(other), HUNT, FIX).select(".finding")
    assert "--set beta=2" in found.text and "Safe range" not in found.text


def test_the_fix_command_states_the_sweeps_inputs_again():
    stated = {
        "x": ArgumentInfo([4, 8], "real", (-50, 50), "float", "flag", "flag"),
        "p": ArgumentInfo([8], "probability", (0, 1), "float", "trial", "flag"),
        "y": ArgumentInfo([8], "real", (-1e4, 1e4), "float", "default", "default"),
    }
    seen = read(result(row(), arguments={"kernels.py:softplus": stated}))
    assert seen.select_one(".remedy .command").text == (
        "stablab fix kernels.py:softplus --dtype float16 "
        "--shape x=4,8 --range x=-50:50 --domain p=probability"
    )


def test_what_a_fix_leaves_or_assumes_and_a_clamp_are_labelled():
    partial = replace(FIX.fix, assumes=["x > 0"], results=[row(reach="typical")])
    [found] = read(replace(FIX, fix=partial)).select(".finding")
    assert all(words in found.text for words in ("partly fixed", "x > 0", "float16 value, at x"))
    figures = {"failures": 7, "bias": None, "changed": 0.25, "largest_change": 3.0}
    offer = Offer(change="clamps x", source="", diff="+ <b>clip</b>\n", **figures)
    [found] = read(replace(FIX, fix=None, no_fix=NoFix("why", False), offer=offer)).select(
        ".finding"
    )
    assert "no verified fix" in found.summary.text
    assert all(
        x in found.select_one(".offer").text for x in ("changes the function", "<b>clip</b>")
    )


def test_a_fix_is_partial_for_the_finding_that_it_leaves():
    near, further = row(reach="typical"), row(line=9, reach="plausible")
    fixed = replace(FIX, results=[near], fix=replace(FIX.fix, results=[further]))
    unrelated = row(line=12, dtype="float64", reach="extreme")
    tags = [x.text for x in read(result(near, further, unrelated), fixed).select(".finding .tag")]
    assert tags == ["fix found", "partial fix found"]


def test_a_finding_recedes_once_its_fix_is_in_the_file():
    shutil.copy(RELEASED / "kernels.py", ".")
    widening = replace(FIX, fix=replace(FIX.fix, diff="+    x = widened(x)\n"))
    assert list(groups(read(result(row()), widening))) == ["plausible"]
    lines = Path("kernels.py").read_text().split("\n")
    Path("kernels.py").write_text("\n".join([*lines[:4], "    x = widened(x)", *lines[4:]]))
    assert list(groups(read(result(row()), widening))) == ["outdated"]
    assert groups(read(result(row(line=6)), widening))["plausible"] == ["softplus"]  # seen since


def test_a_kernel_that_fails_its_gate_leads_though_it_is_stable():
    stored = replace(OVERFLOW.witness, inputs={"q": "@witness.npz:q"})
    plain = {"verdict": "stable", "kinds": [], "reach": None, "blame": []}
    first = row("k.py:reference", relative_error=0.001, **plain)
    kernel = row("k.py:fused", relative_error=0.004, **plain)
    ruling = CheckResult("failed", "over the limit", kernel)
    gate = Gate("failed", [GatedStudy("both", "failed", [ruling])])
    seen = read(result(row(witness=stored)), result(first, kernel, command="compare", gate=gate))
    assert groups(seen) == {"gate": ["fused"], "plausible": ["softplus"]}
    assert "The gate failed" in seen.header.text and "at the saved q" in seen.text
    assert "worse than reference in float16" in seen.select_one("#gate .title").text
    assert [x.text for x in seen.select("#gate tr.fault td")][1:3] == ["0.004", "4.0×"]


def test_a_gate_that_passes_still_shows_what_it_knows_of():
    seen = read(CHECK)
    assert "The gate passed" in seen.header.text
    assert [x.text for x in seen.select(".finding .tag")] == ["known to the gate"] * 2


def test_what_was_not_judged_is_never_called_clear():
    unknown = row(verdict="undecided", where=["no truth"], witness=None)
    sound = row("a.py:g", verdict="stable")
    assert read(result(sound)).h1.text == "Nothing to act on"
    assert read(result(unknown)).h1.text == "Nothing could be judged"
    skipped = [Skipped("a:h\x1b\udc80", "it is private", "private")]
    assert read(result(sound, skipped=skipped)).h1.text == "Nothing to act on"
    late = result(sound, skipped=[*skipped, Skipped("a:slow", "too slow", "timeout")])
    assert read(late).h1.text == "Nothing to act on, but 1 function could not be judged"
    seen = read(result(sound, unknown, errors={"broken": "no file"}, skipped=skipped))
    assert seen.h1.text == "Nothing to act on, but not all could be judged"
    assert all(x in seen.select_one("#gaps").text for x in ("no truth", "no file", r"a:h\x1b\x80"))


def test_an_audit_that_fails_its_gate_on_a_warning_leads_with_it():
    audit = files.load_any(RELEASED / "results/audit/result.json")
    warned = [replace(x, verdict="inaccurate") for x in audit.results if x.verdict == "unstable"]
    audit = replace(audit, results=warned)
    assert groups(read(audit)) == {"warning": ["float16"]}
    assert groups(read(replace(audit, gate=Gate("failed")))) == {"gate": ["float16"]}


def test_a_damaged_input_or_command_loses_only_itself():
    witness = replace(OVERFLOW.witness, inputs={"a": [[1], [1, 2]], "b": 10**400, "x": 12.0})
    seen = read(result(row(witness=witness, reproduce="stablab eval '")))
    assert seen.select_one(".symptom").text == "value inf, exact 12, at x = 12"


def test_every_op_has_a_stable_form_to_show():
    assert all(StableForm(op).source.startswith("def ") for op in CATALOGUE.values())


def test_each_study_of_one_target_keeps_its_own_inputs():
    def study(name, high, line, **changes):
        x = ArgumentInfo([8], "real", (0, high), "float", "flag", "flag")
        return result(row(line=line), name=name, arguments={OVERFLOW.target: {"x": x}}, **changes)

    guessed = {OVERFLOW.target: {"beta": SettingInfo(2, "guess")}}
    joined = combine_studies("check", [study("a", 20, 1), study("b", 90, 2, settings=guessed)], {})
    Path("result.json").write_bytes(as_json(joined))
    first, second = (x.text for x in read(files.load(".")).select(".finding"))
    assert "--range x=0:20" in first and "beta" not in first
    assert "--range x=0:90" in second and "Assumed beta = 2" in second


def test_another_projects_file_of_the_same_name_outdates_nothing():
    Path("kernels.py").write_text("def unrelated(x):\n    return x\n")
    assert list(groups(read(result(row())))) == ["plausible"]
    Path("model.py").write_text("def layer(x):\n    return x\n")
    assert list(groups(read(result(row("model:layer"))))) == ["outdated"]  # its helper is gone


def test_a_gates_failure_leads_even_if_its_line_has_changed():
    Path("kernels.py").write_text("def softplus(x):\n    return x\n")
    gate = Gate("failed", [GatedStudy("s", "failed", [CheckResult("failed", "new", row())])])
    assert list(groups(read(result(row())))) == ["outdated"]
    assert list(groups(read(result(row(), gate=gate)))) == ["gate"]


def test_a_notebook_shows_each_study_of_one_target_and_a_large_scans_name():
    studies = [result(row(), name="wide"), result(row(verdict="stable"), name="narrow")]
    table = BeautifulSoup(combine_studies("check", studies, {})._repr_html_(), "html.parser")
    wide, narrow = (x.text for x in table.select("tr")[-2:])
    assert "wide" in wide and "unstable" in wide
    assert "narrow" in narrow and "unstable" not in narrow
    many = [row(f"module_{n}:function") for n in range(9)]
    assert "scan library" in result(*many, command="scan", name="library")._repr_html_()


def test_users_backticks_and_lone_surrogates_stay_text(tmp_path):
    fixed = replace(FIX, fix=None, no_fix=NoFix("it raised `a` and `b", False))
    why, after = read(fixed).select(".remedy dd")
    assert (why.text, why.code) == ("it raised `a` and `b", None)
    assert after.code.text == "stablab explain"
    scan_files.save(result(row(), command="scan", notes=["\ud800"]), [], tmp_path, None)
    assert r"\ud800" in (tmp_path / "index.html").read_text()


def test_a_card_names_the_fault_that_its_picture_does():
    region = Region("mean / spread", [(44.0, None)], kind="cancellation")
    both = row(kinds=["overflow", "cancellation"], regions=[region], where=[region.describe()])
    assert titles.finding(both).startswith("Cancellation in")
    assert read(result(both)).select_one(".what").text == "cancellation, overflow in float16"
