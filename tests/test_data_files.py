"""Arrays from files as people save them, and study files."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import stablab
from stablab import StablabError
from stablab.inputs import files, tables
from stablab.inputs.files import read_array
from stablab.report.files import folder_names, load, save
from stablab.study import Study
from stablab.studyfile import OPTION_KEYS, read_studies

TABLE = [[1.5, -2.25, 1e-8], [1234.5, 0.125, -3.0]]
SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", ">f8", np.longdouble, ml_dtypes.bfloat16])
@pytest.mark.parametrize("order", "CF")
def test_numpy_files_in_any_type_and_order(tmp_path, dtype, order):
    values = [[1.5, -2.25, 0.0], [96.0, 0.125, -np.inf]]
    array = np.array(values, dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array, y=np.arange(2))
    assert read_array(tmp_path / "a.npy", "x").tolist() == values
    assert read_array(tmp_path / "a.npz", "x").tolist() == values
    assert read_array(f"{tmp_path}/a.npz:y", "x").tolist() == [0, 1]


def test_safetensors(tmp_path):
    path = tmp_path / "t.safetensors"
    save_file({"a": np.array([[1.5, -2]], ml_dtypes.bfloat16), "b": np.array([3], "i4")}, path)
    assert read_array(path, "a").tolist() == [[1.5, -2]]
    assert read_array(f"{path}:b", "x").dtype == np.int64
    with pytest.raises(StablabError, match=r"Choose from: .*x=FILE:KEY"):
        read_array(path, "x")


def test_pickles_cut_and_oversized_files_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps([1.0]))
    np.save(tmp_path / "cut.npy", np.ones(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-8])
    with open(tmp_path / "huge.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**10,)}
        np.lib.format.write_array_header_1_0(file, header)
    (tmp_path / "text.npy").write_text("1")
    causes = dict(objects="pickle", pickle="pickle", cut="cut short", huge="limit", text="not a")
    for name, cause in causes.items():
        with pytest.raises(StablabError, match=f"npy: .*{cause}"):
            read_array(tmp_path / f"{name}.npy", "x")
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 2)
    (tmp_path / "long.csv").write_text("1\n2\n")
    with pytest.raises(StablabError, match="limit"):
        read_array(tmp_path / "long.csv", "x")


@pytest.mark.parametrize(
    "text",
    [
        'a,b,c\n"1.5","-2.25","1e-8"\n"1,234.5",.125,-3\n',
        "Run 7, 2024\n\na;b;c\n1,5;−2,25;1E-08\n;;\n1.234,5;0,125;-3\n",
        ",0,1,2\n0,1.5,-2.25,1e-8\n1,1234.5,0.125,-3\n",
        "# saved\n  1.5  -2.25 1e-8\n1234.5 0.125 -3",
        "id,a,b,c,\nfirst,１．５,-2.25,1e-8,\nsecond,1234.5,0.125,-3,\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert tables.read(text.encode(), "x").tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5\n2,25\n", "line 1.*two columns, or one number"),
        ("1,234\t5\n7\t8\n", "line 1.*thousands"),
        ("0,1,2\n0.5,1.5,2.5\n", "header or a sample"),
        ("1,5;2.5\n3;4\n", "decimal mark"),
        ("1.5,2\n3.5\n4.5,5\n", "line 2 has 1"),
        ("x\nabout 1.5\n2.5\n", "line 2"),
        ("x,y\n1.5,2\n", "x=FILE:x"),
        ("1.5\ntotal\n2.5\n", "line 2: 'total'"),
        ("", "no numbers"),
    ],
)
def test_ambiguous_tables_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        tables.read(text.encode(), "x")


@SEEDED
@given(
    st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(st.floats(), min_size=n, max_size=n), min_size=1, max_size=5)
    ),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), (" ", ".")]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.booleans(),
    st.booleans(),
)
def test_any_table_reads_back(rows, marks, newline, encoding, title, header):
    separator, decimal = marks
    lines = [[f"{x:.17e}".replace(".", decimal) for x in row] for row in rows]
    lines = [["Données"]] * title + [[f"c{n}" for n in range(len(rows[0]))]] * header + lines
    raw = newline.join(map(separator.join, lines)).encode(encoding)
    try:
        np.testing.assert_array_equal(tables.read(raw, "x"), rows)
    except ValueError as error:
        assert (len(rows[0]), decimal) == (1, ",") and "decimal comma" in str(error)


@SEEDED
@given(st.text('019,;.\t\n -e"x#n', max_size=30))
def test_any_text_is_a_table_or_a_reason(text):
    try:
        assert tables.read(text.encode(), "x").size
    except ValueError as error:
        assert any(word in str(error) for word in ("line", "no numbers", "column"))


def test_arguments_share_a_table_and_one_value_is_squeezed(tmp_path):
    (path := tmp_path / "t.csv").write_text("y,x\n1.5,2\n3,4\n")
    assert Study.of("f", data={"x": path, "y": path}).data["x"].tolist() == [2, 4]
    path.write_text("1.5,2,3\n")
    assert Study.of("f", at={"x": f"@{path}"}, dtype="FLOAT16").at["x"].tolist() == [1.5, 2, 3]


def test_broken_rows_are_counted_and_masks_work():
    x = np.random.default_rng(0).normal(size=(10, 4))
    x[:3, 2:], x[3, 0], x[4, 0], x[5, 0], x[6, 0] = -np.inf, np.nan, np.inf, 1e6, -1e9
    result = stablab.sweep("softmax:shifted", data={"x": x}, dtype="float16", grad=False)
    (row,) = result.results
    assert (row.verdict, row.points, row.excluded) == ("stable", 10, 3)
    assert [note[:7] for note in result.notes] == ["2 of 10", "3 of 10", "2 of 10"]


@pytest.mark.parametrize(
    "options",
    [{"samples": 10**12}, {"shape": {"x": [10**5] * 2}}, {"shape": {"x": [1] * 40}}],
)
def test_limits_refuse_before_any_work(options):
    with pytest.raises(StablabError, match="over the limit"):
        Study.of("f", **options)
    assert Study.of("f", samples=1e10).samples == 10**10


def test_a_huge_step_is_refused(monkeypatch):
    monkeypatch.setattr("stablab.analysis.formula.MAX_STEP_ELEMENTS", 60)
    with pytest.raises(StablabError, match="64 elements, over the limit"):
        stablab.sweep(lambda x: np.sum(x[:, None] * x), dtype="float32")


def studies_in(folder, text, name="s.toml"):
    (folder / name).write_text(text)
    return read_studies([folder / name])


def test_paths_lead_from_the_study_file(tmp_path):
    text = """
    [tool.stablab]
    no_grad = true
    [[tool.stablab.study]]
    target = ["k.py:f", "softmax:naive"]
    reference = "k.py:g"
    inputs = "k.py:draw"
    at = { x = "@x.npy", y = "1e-8" }
    data = { z = "z.csv" }
    """
    (study,) = studies_in(tmp_path, text, "pyproject.toml")
    assert study.targets == (f"{tmp_path}/k.py:f", "softmax:naive")
    assert study.options == {
        "reference": f"{tmp_path}/k.py:g",
        "inputs": f"{tmp_path}/k.py:draw",
        "at": {"x": f"@{tmp_path}/x.npy", "y": "1e-8"},
        "data": {"z": f"@{tmp_path}/z.csv"},
        "grad": False,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[study]]\ntarget="a"\nfail-on="x"', r"'fail-on' in .*s\.toml.*mean 'fail_on'"),
        ('[[studys]]\ntarget="a"', r"'studys' in .*s\.toml.*mean 'study'"),
        ('[[study]]\ntarget="a"\n[[study]]\ntarget="a"', "two studies are named 'a'"),
        ('[[study]]\nname="a"', "needs a target"),
        ("[[study", "not valid TOML"),
        ("", r"no \[\[study"),
    ],
)
def test_bad_study_files(tmp_path, text, cause):
    with pytest.raises(StablabError, match=cause):
        studies_in(tmp_path, text)


VALUES = st.recursive(
    st.integers(-2, 9) | st.booleans() | st.floats(-9, 9) | st.text("ax1:,.-e[]", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("x"), inner),
    max_leaves=4,
)


def toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}={toml(v)}" for k, v in value.items()) + "}"
    return f"[{','.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


@SEEDED
@given(st.dictionaries(st.sampled_from([*OPTION_KEYS, "name", "no_grad"]), VALUES, max_size=2))
def test_any_study_is_read_or_refused_in_words(tmp_path_factory, keys):
    text = '\ufeff[[study]]\r\ntarget="t"\r\n' + "\n".join(
        f"{k}={toml(v)}" for k, v in keys.items()
    )
    try:
        (study,) = studies_in(tmp_path_factory.getbasetemp(), text)
        Study.of(study.targets, **study.options)
    except StablabError as error:
        assert "not valid TOML" not in str(error)
    else:
        assert study.name == keys.get("name", "t")
        assert study.options.keys() >= keys.keys() - {"name", "no_grad"}


@SEEDED
@given(
    st.lists(st.text("a./\\\0é -") | st.sampled_from(["..", "../a", "/a", "A", "a"]), max_size=4)
)
def test_names_give_distinct_folders_inside_out(names):
    folders = folder_names(names)
    assert len({folder.casefold() for folder in folders}) == len(names)
    assert all(f.strip(".") and not {"/", "\\", "\0"} & set(f) for f in folders)


def test_results_survive_a_full_disk_and_know_their_schema(tmp_path, monkeypatch):
    result = stablab.evaluate("softplus:naive", at={"x": 12}, dtype="float16")
    (path,) = save(result, tmp_path, plot=False)
    for fault, seen in (
        (OSError(28, "No space"), StablabError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ):

        def fail(_, fault=fault):
            raise fault

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fail)
            with pytest.raises(seen):
                save(stablab.Result(command="x", environment={}, results=[]), tmp_path, plot=False)
    assert list(tmp_path.iterdir()) == [path]
    path.write_text(json.dumps({**json.loads(path.read_text()), "later": 1}))
    assert load(tmp_path).to_dict() == result.to_dict()
    path.write_text('{"schema": 2}')
    with pytest.raises(StablabError, match="newer stablab"):
        load(path)
