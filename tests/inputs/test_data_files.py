"""`--data` and `--at @file`: files as people save them give the same numbers, or a message."""

import io
import json
import math
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checks import assert_exact, row_of
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab import StablabError
from stablab.commands.sweep import plan
from stablab.inputs import files, tables
from stablab.inputs.files import read_array

NUMBERS = [[1.5, -2.25, 0.125], [1024.0, 0.5, -3.0]]  # exact in every format
ROWS = [[1.5, -2.25, 1e-8], [1234.5, 0.125, 3.0]]
seeded = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="x.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def safetensors(header, body=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", np.longdouble, ml_dtypes.bfloat16]
)
def test_any_float_dtype_byte_order_and_memory_order(dtype, order):
    array = np.array(NUMBERS, dtype, order=order)
    np.save("x.npy", array)
    np.savez("x.npz", array)
    np.savez_compressed("small.npz", other=np.ones(2), x=array)
    for file in ("x.npy", "x.npz", "small.npz"):
        assert read_array(file, "x").tolist() == NUMBERS


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_safetensors_written_by_its_own_library(dtype):
    library = pytest.importorskip("safetensors.numpy")
    arrays = {"labels": np.array([2, 0], np.int32), "h.0.logits": np.array(NUMBERS, dtype)}
    library.save_file(arrays, "t.safetensors", metadata={"format": "np"})
    assert read_array("t.safetensors:h.0.logits", "x").tolist() == NUMBERS
    labels = read_array("t.safetensors", "labels")
    assert (labels.tolist(), labels.dtype) == ([2, 0], np.int64)


def test_an_archive_of_several_arrays_needs_a_name():
    np.savez("x.npz", logits=np.ones(2), labels=np.zeros(2))
    with pytest.raises(StablabError, match=r"logits, labels. Pick one as x=FILE:KEY"):
        read_array("x.npz", "x")
    with pytest.raises(StablabError, match="Did you mean 'logits'"):
        read_array("x.npz:logit", "x")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def zipped(name, content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize(
    "name, content",
    [
        ("x.npy", npy(np.array([Marker()]))),
        ("x.npz", zipped("x.npy", npy(np.array([Marker()])))),
        ("x.npy", pickle.dumps(Marker())),
        ("x.pkl", pickle.dumps(Marker(), protocol=0)),
        ("x.pt", zipped("archive/data.pkl", pickle.dumps(Marker()))),
    ],
    ids=["objects", "zipped objects", "misnamed", "text protocol", "torch"],
)
def test_pickles_are_never_loaded(name, content):
    with pytest.raises(StablabError, match=r"pickle.*never loads"):
        read_array(saved(content, name), "x")
    assert not Path("unpickled").exists()


CLEAN = "1.5,-2.25,1e-08\n1234.5,0.125,3\n"
EUROPEAN = "1,5;-2,25;1,00E-08\n1234,5;0,125;3\n"
UNTIDY = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": ("Größen\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": '"1,5","-2,25","1e-8"\n"1234,5","0,125",3\n',
    "thousands": '1.5,-2.25,1e-8\n"1,234.5",0.125,3\n',
    "European thousands": EUROPEAN.replace("1234", "1.234"),
    "tabs": CLEAN.replace(",", "\t"),
    "savetxt": "# a b c\n" + CLEAN.replace(",", "  "),
    "header": "a,b,c\n" + CLEAN,
    "title": "Logits of layer 3\n" + CLEAN,
    "padded title and header": "Logits;;\n;;\na;b;c\n" + EUROPEAN,
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n \n,,\n"),
    "strings": '"1.5","-2.25","1e-8"\n"1234.5","0.125","3"',
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "pandas": ",0,1,2\n0,1.5,-2.25,1e-08\n1,1234.5,0.125,3.0\n",
    "Excel's sep line": "sep=;\n" + EUROPEAN,
    "labels and full-width digits": "id,a,b,c,\nfirst,１．５,-2.25,1e-8,\nnext,1234.5,.125,3,\n",
    "a title with numbers": "Run 7, 2024\n\na;b;c\n" + EUROPEAN,
    "typeset minus": CLEAN.replace("-2", "−2"),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_an_untidy_table_gives_the_clean_numbers(form):
    assert read_array(saved(UNTIDY[form]), "x").tolist() == ROWS


@pytest.mark.parametrize(
    "content, expected",
    [
        (
            "1,nan,-inf\n2,,Infinity\n3,NA,#NUM!",
            [[1, "nan", "-inf"], [2, "nan", "inf"], [3, "nan", "nan"]],
        ),
        ('loss\n1.5\n""\n2.5\n', [1.5, "nan", 2.5]),
        ("sep=;\n1,5\n2,25\n", [1.5, 2.25]),
        ("sep=,\n1,5\n2,25\n", [[1, 5], [2, 25]]),
        ("0,05\n2,25\n", [0.05, 2.25]),
    ],
)
def test_missing_values_and_resolved_commas(content, expected):
    np.testing.assert_array_equal(read_array(saved(content), "x"), np.array(expected, float))


@pytest.mark.parametrize(
    "content, message",
    [
        ("1,5\n2,25\n", "line 1: '1,5' may be two columns, or one number with a decimal comma"),
        ("1,234\t2\n3\t4\n", "line 1: the comma of '1,234' may be a decimal one or mark thousands"),
        ("1,5;2.5\n", "line 1: '2.5' has a '.', but other numbers have ','"),
        ("0,1,2\n0.5,1.5,2.5\n", "line 1 counts from 0, so it may be a header or a sample"),
        ("about 1.5\n2.5\n3.5\n", "line 1: 'about 1.5' is neither a number nor a"),
        ("x,y\n1.5,2.5\n", "one of its 2 columns is named x"),
        ("1.5,2.5\n3.5\n4.5,5.5\n", "line 2 has 1 cells, but line 1 has 2"),
        ("1.5,2.5\n3.5,1_0\n", "line 2: '1_0' is not a number"),
        ("1.5\ntotal\n2.5\n", "line 2: 'total' is not a number"),
        ("x\nabout 1.5\n2.5\n", "line 2"),
        ("a,b\n", "no numbers"),
        ("", "no numbers"),
        (b"\0\1\2", "not .npy, .npz, .safetensors or text"),
        (npy(np.ones(9))[:-1], "cut short"),
        (npy(np.ones(9)).replace(b"<f8", b"08,"), "cannot read"),
        (npy(np.ones(2, "datetime64[s]")), "datetime64[s] values"),
        (zipped("xl/workbook.xml", ""), "Save a spreadsheet as CSV"),
        (safetensors({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}), "damaged"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "binary",
)
def test_an_ambiguous_or_damaged_file_is_refused_with_the_cause(content, message):
    with pytest.raises(StablabError, match=r"cannot read x\.csv") as error:
        read_array(saved(content), "x")
    assert message in str(error.value)


def test_a_misnamed_or_missing_file_is_refused():
    with pytest.raises(StablabError, match=r"it is not a \.npy file"):
        read_array(saved("1", "x.npy"), "x")
    with pytest.raises(StablabError, match="no such file for x"):
        read_array("absent.csv", "x")


def test_size_limits_refuse_from_the_header_alone():
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    with pytest.raises(StablabError, match="1,000,000,000,000 numbers, over the limit"):
        read_array(saved(stream.getvalue(), "x.npy"), "x")
    with open("x.csv", "wb") as sparse:
        sparse.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(StablabError, match="over the limit of 128 MiB"):
        read_array("x.csv", "x")


@seeded
@given(
    rows=st.integers(1, 4).flatmap(
        lambda width: st.lists(
            st.lists(st.floats(), min_size=width, max_size=width), min_size=1, max_size=5
        )
    ),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    spell=st.sampled_from([repr, "{:.17e}".format, "{:.17G}".format]),
    quote=st.sampled_from(["", '"']),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.booleans(),
    header=st.booleans(),
)
def test_a_table_is_read_exactly_or_refused_as_ambiguous(
    rows, dialect, spell, quote, ending, encoding, title, header
):
    separator, mark = dialect
    cells = [[quote + spell(x).replace(".", mark) + quote for x in row] for row in rows]
    above = [["Exported logits"]] * title + [list("abcd")[: len(rows[0])]] * header
    raw = ending.join(separator.join(line) for line in above + cells).encode(encoding)
    try:
        table = tables.read(raw, "x")
    except ValueError as error:
        assert " may be " in str(error)
    else:
        assert repr(table.tolist()) == repr(rows)


@seeded
@given(st.text('0123456789.,;\t\n\r "e-#xnaif=', max_size=30))
def test_any_text_is_a_table_or_a_message(text):
    try:
        table = tables.read(text.encode(), "x")
    except ValueError as error:
        assert any(word in str(error) for word in ("line ", "no numbers", "column"))
    else:
        assert table.ndim == 2 and table.size


@pytest.mark.parametrize("content", [npy(np.array([1.5, -2.0])), "1.5,-2.0", "x\n1.5\n-2\n"])
def test_at_takes_a_file_as_one_value(content):
    at = {"x": "@" + saved(content, "x.data")}
    row = row_of(stablab.evaluate(lambda x: x * x, at=at, dtype="FLOAT32"))
    assert row.witness.inputs == {"x": [1.5, -2.0]}
    assert_exact(row.witness.exact, [2.25, 4], "float32")


def test_arguments_share_a_table_by_its_header():
    data = dict.fromkeys("ab", saved("b;note;a\n0,5;first;300\n1,5;second;2\n"))
    row = row_of(stablab.sweep(lambda a, b: a * a * b, data=data, dtype="float16", grad=False))
    assert (row.points, row.nonfinite, row.witness.inputs) == (2, 1, {"a": 300, "b": 0.5})


def test_broken_rows_are_counted_and_masks_are_judged():
    text = "0,1,-inf\nnan,1,2\n0.5,inf,1\n12,-inf,1\n1,2,3\n1e6,0,0\n"
    result = stablab.compare(
        "softmax:naive", "softmax:shifted", data={"x": saved(text)}, dtype="float16", grad=False
    )
    naive, shifted = result.results
    assert (shifted.verdict, shifted.points, shifted.excluded) == ("stable", 6, 3)
    assert (naive.verdict, naive.nonfinite) == ("unstable", 1)
    assert naive.witness.inputs == {"x": [12, "-inf", 1]}
    share = 1 / (1 + math.exp(-11))
    assert_exact(naive.witness.exact, [share, 0, 1 - share], "float16")
    notes = "\n".join(result.notes)
    assert "2 of 6 rows of the data have NaN or +inf" in notes
    assert "2 of 6 rows of the data have -inf, which is kept as a mask" in notes
    assert "1 of 6 rows of the data has a number that overflows float16" in notes


def test_data_with_no_sound_row_is_not_called_stable():
    result = stablab.sweep("softmax:shifted", data={"x": np.full((3, 4), np.nan)}, dtype="float32")
    assert {row.verdict for row in result.results} == {"undecided"}


@pytest.mark.parametrize("row, column", [(0, 0), (2, 1), (4, 2)])
def test_every_element_meets_its_own_row_across_chunks(row, column, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNK_POINTS", 4)
    x, scale = np.ones((5, 3)), np.arange(1.0, 6)
    x[row, column] = 300
    result = stablab.sweep(
        lambda x, t: x * x * t / 64, data={"x": x, "t": scale}, dtype="float16", grad=False
    )
    found = row_of(result)
    assert (found.points, found.nonfinite) == (15, 1)
    assert np.ravel(found.witness.inputs["t"]).tolist() == [row + 1]


def test_a_column_of_samples_is_passed_as_a_vector_if_the_function_takes_one():
    calls = []

    def softplus(x):
        calls.append(x.size)
        return np.log1p(np.exp(x))

    samples = {"x": np.linspace(-5, 100, 3000)}
    row = stablab.sweep(softplus, data=samples, dtype="float32", grad=False).results[0]
    assert (row.points, row.nonfinite) == (3000, np.count_nonzero(samples["x"] > 88.72284))
    assert len(calls) < 300
