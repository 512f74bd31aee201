"""Study files: how they are read, and what `stablab run` makes of them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stablab import StablabError
from stablab.cli import main
from stablab.commands.run import run as measure
from stablab.options import declarations, studyfile
from stablab.options.study import Study
from stablab.options.studyfile import CONTROL_KEYS, read_studies
from stablab.report import files
from stablab.report.folders import ResultSource, choose

STUDY = """\
[[study]]
name = "norm"
target = "layer_norm:naive"
dtype = ["float16", "bfloat16"]
range = { x = [-1e4, 1e4] }
shape = { x = [4, 8] }
set = { eps = 1e-8 }
samples = 1000
"""
seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="s.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_studies([name])


def checked(saved):
    return Study.of(saved.targets, **saved.options)


def run(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code


FORMS = {
    "clean": STUDY,
    "BOM": "\ufeff" + STUDY,
    "UTF-16": STUDY.encode("utf-16"),
    "CRLF": STUDY.replace("\n", "\r\n"),
    "one table": STUDY.replace("[[study]]", "[study]"),
    "pyproject": "[project]\nname = 'p'\n" + STUDY.replace("[[study", "[[tool.stablab.study"),
    "numbers as strings": STUDY.replace("1e-8", '"1e-8"').replace("1000", '"1e3"'),
    "bounds as strings": STUDY.replace("[-1e4, 1e4]", '["-1e4", "1e4"]'),
    "as flags": STUDY.replace("[-1e4, 1e4]", '"-1e4:1e4"').replace("[4, 8]", '"4,8"'),
    "upper case": STUDY.replace('["float16", "bfloat16"]', '"FLOAT16, BF16"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_study_means_the_same_however_it_is_saved(form):
    (saved,) = read(FORMS[form])
    study = checked(saved)
    assert (saved.name, study.target, study.samples) == ("norm", ("layer_norm:naive",), 1000)
    assert [fmt.name for fmt in study.dtype] == ["float16", "bfloat16"]
    assert (study.range, study.shape) == ({"x": (-1e4, 1e4)}, {"x": (4, 8)})
    assert study.set == {"eps": 1e-8}


@pytest.mark.parametrize(
    "content, message",
    [
        (STUDY + "dtpye = 1", "key 'dtpye' in study 'norm' of s.toml. Did you mean 'dtype'?"),
        (STUDY + "fail-on = 1", "key 'fail-on' in study 'norm' of s.toml. Did you mean 'fail_on'?"),
        (STUDY + "SEED = 1", "key 'SEED' in study 'norm' of s.toml. Did you mean 'seed'?"),
        ("sample = 1\n" + STUDY, "key 'sample' in s.toml. Did you mean 'samples'?"),
        ("[[studies]]", "key 'studies' in s.toml. Did you mean 'study'?"),
        ("[[study]]\ntargets = 'exp'", "study 1 of s.toml. Did you mean 'target'?"),
        ("[[study]]\nname = 'a'", "study 'a' of s.toml needs a target"),
        (STUDY + STUDY, "two studies are named 'norm', in s.toml"),
        (STUDY + "no_plot = 'false'", "no_plot must be true or false"),
        (STUDY + "grad = true\nno_grad = true", "both grad and no_grad"),
        (STUDY + "seed = ", "s.toml is not valid TOML"),
        ("a = " + "[" * 5000, "s.toml is not valid TOML"),
        ("", "s.toml has no [[study]] table"),
        ("[tool.ruff]", "s.toml has no [[tool.stablab.study]] table"),
    ],
    ids=range(14),
)
def test_a_mistake_is_named_with_its_file(content, message):
    with pytest.raises(StablabError) as error:
        read(content)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": {"x": "9" * 5000}},
        {"data": {"x": "~\0"}},
        {"at": {"x": "[]*" + "9" * 30}},
        {"at": {"x": "[" * 5000}},
    ],
)
def test_values_that_trip_python_itself_get_a_message(options):
    with pytest.raises(StablabError, match="x"):
        Study.of("exp", **options)


def test_a_huge_study_file_is_refused():
    with open("s.toml", "wb") as sparse:
        sparse.truncate(studyfile.MAX_BYTES + 1)
    with pytest.raises(StablabError, match="over the limit of 16 MiB"):
        read_studies(["s.toml"])


def test_flags_override_a_study_which_overrides_the_top_level():
    first, second = read(
        "samples = 5\nseed = 1\nno_grad = true\n" + STUDY + "[[study]]\ntarget='exp'"
    )
    assert (checked(first).samples, checked(first).seed, checked(first).grad) == (1000, 1, False)
    assert (second.name, checked(second).samples) == ("exp", 5)
    flagged = checked(first.overridden({"samples": "7", "seed": None, "set": {"axis": "0"}}))
    assert (flagged.samples, flagged.seed, flagged.set) == (7, 1, {"eps": 1e-8, "axis": 0})


def test_paths_lead_from_the_file():
    text = """[[study]]
        target = "k.py:f"
        reference = "k.py:g"
        data = { x = "x.npy" }
        at = { t = "@t.csv" }
        dtype = "float16"
        no_grad = true"""
    (saved,) = read(text, "sub/s.toml")
    Path("sub/k.py").write_text("f = lambda x, t: x * x / t\ng = lambda x, t: x / t * x")
    Path("sub/t.csv").write_text("100")
    np.save("sub/x.npy", [1.0, 300.0])
    (row,) = measure(saved).results
    assert (row.points, row.nonfinite, float(row.witness.exact[0])) == (2, 1, 900)


def test_only_files_are_moved_and_catalogue_names_stay():
    text = "target = ['k.py:f', 'exp']\ninputs = 'k.py:draw'\nat = { y = '1e-8' }\nbaseline = 'b'"
    (saved,) = read("[[tool.stablab.study]]\n" + text, "sub/pyproject.toml")
    assert (saved.command, saved.targets) == ("compare", ("sub/k.py:f", "exp"))
    assert saved.options == {"inputs": "sub/k.py:draw", "at": {"y": "1e-8"}}
    assert saved.controls == {"baseline": Path("sub/b")}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(k)} = {toml(x)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


@seeded
@given(
    bounds=st.lists(st.floats(allow_nan=False), min_size=2, max_size=2).map(sorted),
    shape=st.lists(st.integers(1, 9), max_size=3),
    eps=st.floats(allow_nan=False),
    seed=st.integers(0, 2**63 - 1),
    as_text=st.booleans(),
    shared=st.integers(0, 4),
)
def test_values_survive_the_file(bounds, shape, eps, seed, as_text, shared):
    spell = repr if as_text else lambda x: x
    values = {
        "range": {"x": [*map(spell, bounds)]},
        "shape": {"x": spell(shape)},
        "set": {"eps": spell(eps)},
        "seed": spell(seed),
    }
    lines = [f"{key} = {toml(value)}" for key, value in values.items()]
    lines.insert(shared, "[[study]]\ntarget = 'exp'")
    study = checked(*read("\n".join(lines)))
    assert (study.range, study.shape) == ({"x": tuple(bounds)}, {"x": tuple(shape)})
    assert (study.set, study.seed) == ({"eps": eps}, seed)


ANY_VALUE = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text("0123456789[],:.*-e@x", max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "length"]), inner)
    ),
    max_leaves=5,
)


@seeded
@given(key=st.sampled_from([*declarations.STUDY.options, *CONTROL_KEYS, "name"]), value=ANY_VALUE)
def test_any_value_is_taken_or_refused_with_a_message(key, value):
    try:
        study = checked(*read(f"[[study]]\ntarget = 'exp'\n{key} = {toml(value)}"))
    except StablabError as error:
        assert any(word in str(error) for word in (key, "x", "length", "format"))
    else:
        assert study.samples >= 1 and study.dtype


@seeded
@given(st.lists(st.text("./\\aA -\0:~é", max_size=5) | st.text(max_size=300), max_size=5))
def test_every_name_gets_one_folder_of_its_own(names):
    folders = [path.name for path in choose(Path("out"), [ResultSource(n, ["exp"]) for n in names])]
    assert len({folder.casefold() for folder in folders}) == len(names)
    for folder in folders:
        assert Path("out", folder).resolve().parent == Path("out").resolve()
        assert len(folder.encode()) < 255 and "\\" not in folder


def test_run_keeps_every_file_in_out_and_indexes_them(tmp_path, capfd):
    names = ["../../up", str(tmp_path / "absolute"), "..", "README.md", "<b>[x](y)</b>"]
    studies = "".join(f"[[study]]\nname = {toml(n)}\ntarget = 'exp:direct'\n" for n in names)
    read("dtype = 'float32'\nsamples = 8\nno_plot = true\nno_grad = true\n" + studies)
    assert run("run", "s.toml", "--out", "a/b/out") == 0
    written = {path for path in Path().rglob("*") if path.is_file()} - {Path("s.toml")}
    results = set(Path("a/b/out").glob("*/result.json"))
    assert written == {*results, Path("a/b/out/README.md")}
    assert sorted(files.load(path).name for path in results) == sorted(names)
    index = Path("a/b/out/README.md").read_text()
    assert index.count("\n## ") == 5 and "[x](y)" not in index
    assert "<b>[x](y)</b>" in capfd.readouterr().out


def test_vary_runs_each_value_of_a_setting():
    Path("k.py").write_text("def f(x, scale=1):\n    return x * scale / scale")
    study = "[[study]]\ntarget='k.py:f'\ndtype='float16'\nsamples=64\nrange={x=[100, 200]}\n"
    row = measure(*read(study + "no_grad = true\nvary = { scale = [2, '1024'] }")).results[0]
    assert (row.points, row.nonfinite, row.witness.settings) == (64, 32, {"scale": 1024})


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"schema": 2, "results": "rearranged"}', "from a newer stablab: its schema is 2"),
        ('{"schema": 1, "results": [', "is not a stablab result"),
        ('{"schema": 1, "command": "sweep", "results": 3}', "is not a stablab result"),
        ("[]", "it has no 'schema' number"),
    ],
)
def test_a_newer_or_damaged_result_is_refused(content, message, capfd):
    Path("result.json").write_text(content)
    assert run("report", "result.json") == 2
    assert message in capfd.readouterr().err
    assert not Path("index.html").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_name_survives_each_common_encoding(encoding):
    (study,) = read(
        STUDY.replace('"norm"', '"größe"').replace("'norm'", "'größe'").encode(encoding)
    )
    assert study.name == "größe"
