"""No row or column of a table is dropped or added in silence."""

import csv
import io
import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from checks import TESTS
from gate_runs import runner
from hypothesis import given, settings
from hypothesis import strategies as st

from stablab.inputs import tables
from stablab.inputs.files import read_array

NAN = float("nan")
VALUES = np.array([[1.5, -2.25, 1e-8], [1234.5, 0.125, 3.0], [-7.0, 20000.25, 0.5]])


def read(text, column=None, name="x", shared=False):
    """The table, and the notes on it."""
    notes = []
    raw = text.encode() if isinstance(text, str) else text
    return tables.read(raw, name, column, shared, notes.append), ". ".join(notes)


def assert_reads(text, expected, **options):
    np.testing.assert_array_equal(read(text, **options)[0], np.array(expected, float), strict=True)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    for name in ("first_row_gap.csv", "savetxt_header.csv", "series.csv", "pair.py"):
        shutil.copy(TESTS / "faults" / name, tmp_path)
    return runner(tmp_path, monkeypatch, capfd)


def test_a_gap_in_the_first_row_hides_no_overflow(run):
    code, out, _ = run("check softmax:naive --dtype float32 --data x=first_row_gap.csv")
    assert code == 1 and "column 'name' (labels)" in " ".join(out.split())
    notes = []
    table = read_array("first_row_gap.csv", "x", note=notes.append)
    np.testing.assert_array_equal(table, [[x, 1, 2] for x in (NAN, 500.5, 600.5, 700.5)])
    assert notes == ["first_row_gap.csv: left out line 1 (the header), column 'name' (labels)"]


def test_arguments_take_their_columns_from_the_header_of_savetxt(run):
    data = "--data x=savetxt_header.csv --data y=savetxt_header.csv"
    assert run(f"check pair.py:log_ratio --dtype float32 {data}")[0] == 1
    assert read_array("savetxt_header.csv", "y", shared=True).tolist() == [-50.5, 2.5]


def test_the_header_of_a_pandas_series_is_never_a_sample(run):
    code, _, err = run("check k.py:good --dtype float32 --data x=series.csv")
    assert code == 2 and "line 1 counts from 0, so it may be a header or a sample" in err
    assert read_array("series.csv:0", "x").tolist() == [1.5, -2.25, 3]
    Path("series.csv").write_text("0.0\n1.5\n")
    assert read_array("series.csv", "x").tolist() == [0, 1.5]


def indexes(pandas):
    days = pandas.date_range("2024-01-30", periods=3)
    return {
        "default": pandas.RangeIndex(3),
        "filtered": pandas.Index([7, 2, 40]),
        "labels": pandas.Index(["a cat", "1st, or so", "<b>"]),
        "dates": days,
        "two levels": pandas.MultiIndex.from_tuples([(0, 5), (0, 6), (1, 5)]),
        "named": pandas.RangeIndex(3, name="sample"),
        "named steps": pandas.Index([10, 20, 50], name="step"),
        "named labels": pandas.Index(["a", "b", "c"], name="layer"),
        "named dates": days.rename("day"),
    }


@pytest.mark.parametrize("gap", [False, True], ids=["whole", "gap"])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sep": "\t", "na_rep": "NA"},
        {"sep": ";", "decimal": ","},
        {"sep": " ", "na_rep": "nan"},
        {"quoting": csv.QUOTE_ALL},
        {"quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\r\n"},
        {"float_format": "%.8e"},
    ],
    ids=str,
)
def test_what_pandas_writes_is_read_exactly_unless_it_is_ambiguous(options, width, gap):
    pandas = pytest.importorskip("pandas")
    values = VALUES[:, :width].copy()
    values[0, 0] = NAN if gap else values[0, 0]
    for (kind, index), named in itertools.product(indexes(pandas).items(), (True, False)):
        frame = pandas.DataFrame(values, index, list("abc")[:width] if named else None)
        for with_index, header in itertools.product((True, False), repeat=2):
            if (
                with_index and not header and kind in ("filtered", "two levels", "named steps")
            ) or (options.get("sep") == " " and kind == "two levels"):
                continue  # nothing in such a file tells the index from the numbers
            text = frame.to_csv(index=with_index, header=header, **options)
            if gap and width == 1 and with_index and not header and index.dtype.kind != "i":
                table, note = read(text)  # a label without a number looks like a padded title
                assert len(table) == 3 or "line 1 (above the table)" in note
                continue
            numbered = with_index and kind in ("default", "named", "named steps")
            ambiguous = (
                (
                    header
                    and not named
                    and (not with_index or kind in ("named labels", "named dates"))
                )
                or (numbered and (not header or (named and kind != "default")))
                or (options.get("sep") == " " and kind == "filtered")
                or (width == 1 and "decimal" in options and not with_index)
            )
            try:
                found = read(text)[0]
            except ValueError as error:
                assert ambiguous and " may be " in str(error), (text, error)
            else:
                np.testing.assert_array_equal(found, values, text, strict=True)


def test_other_tables_of_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(VALUES, columns=list("abc"))
    grouped = frame.set_axis(pandas.MultiIndex.from_product([["logits"], list("abc")]), axis=1)
    totals = pandas.concat([frame, frame.sum().to_frame("Total").T])
    for text in (
        frame.to_string(float_format="%.8e"),
        frame.to_csv(index_label=False),
        pandas.read_csv(io.StringIO(frame.to_csv())).to_csv(),
        grouped.to_csv(),
        grouped.rename(columns={"a": 0, "b": 1, "c": 2}).to_csv(),
        totals.to_csv(),
        frame[:1].to_csv() + frame[1:].to_csv(),
        pandas.DataFrame(VALUES[:2]).to_csv() + pandas.DataFrame(VALUES[2:]).to_csv(),
    ):
        assert_reads(text, VALUES)
    assert_reads(frame.rename_axis("step").to_csv(), VALUES, column="a,b,c")
    assert_reads(frame.rename_axis("step").to_csv(), np.c_[0:3, VALUES], column="*")


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ";", ", "])
@pytest.mark.parametrize("fmt", ["%.18e", "%g", "%16.8f"])
def test_what_savetxt_writes(delimiter, fmt):
    values = VALUES.round(1)
    for options in (
        {"header": delimiter.join("abc"), "comments": ""},
        {"header": delimiter.join("abc")},
        {"header": "Logits of 3 inputs\na b c", "footer": "the end"},
        {"header": "a,b,c", "comments": "#"},
    ):
        np.savetxt(stream := io.StringIO(), values, fmt, delimiter, **options)
        assert_reads(stream.getvalue(), values)
        assert_reads(stream.getvalue(), values[:, 1:2], name="b", shared=True)


LABELS = st.sampled_from(
    ["cat", "a, b", 'a "b"', "two\nlines", "h.0.attn", "1st", "2024-01-30", "名"]
)
CELLS = st.none() | st.floats(-1e9, 1e9)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    rows=st.lists(st.tuples(LABELS, CELLS, CELLS), min_size=1, max_size=4),
    place=st.integers(0, 2),
    dialect=st.sampled_from(["excel", "excel-tab", "unix"]),
    header=st.booleans(),
)
def test_what_csv_writer_writes_keeps_every_row_and_column(rows, place, dialect, header):
    rows = [("last", 0.5, 1.5), *rows, ("last", 0.5, 1.5)][header:]
    lines = [("name", "a", "b")] * header + rows
    cells = [[*line[1 : place + 1], line[0], *line[place + 1 :]] for line in lines]
    csv.writer(stream := io.StringIO(), dialect).writerows(cells)
    assert_reads(stream.getvalue(), [row[1:] for row in rows])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(
        st.lists(st.sampled_from(["", "0", "1", "2.5", "a", "b c", "NA", "#"]), max_size=3),
        max_size=5,
    )
)
def test_every_line_is_a_sample_or_is_named_in_a_note(lines):
    written = [",".join(cells) for cells in lines]
    with suppress(ValueError):
        table, notes = read("sep=,\n" + "\n".join(written))
        named = sum(
            len(part.partition("(")[0].split(",")) + ("more" in part)
            for part in notes.partition(". ")[0].removeprefix("left out ").split("), ")
            if part.startswith("line") and "(" in part
        )
        assert len(table) + named == sum(map(bool, written))


@pytest.mark.parametrize(
    "text, expected, note",
    [
        ("1.5,2\n3,4\n", [[1.5, 2], [3, 4]], ""),
        ("Run 7,,\nSeed,42,\na,b,c\n1.5,2,3\n", [[1.5, 2, 3]], "lines 1, 2 (above the table)"),
        ('Report\n""\nloss\n1.5\n', [[1.5]], "(above the table)"),
        ('loss\n""\n1.5\n', [[NAN], [1.5]], "line 1 (the header)"),
        ('""\n1.5\n', [[NAN], [1.5]], ""),
        ("name,a,b\ncat,,\ndog,1.5,2\n", [[NAN, NAN], [1.5, 2]], "column 'name' (labels)"),
        ("cat,,1\ndog,1.5,2\ncow,2.5,3\n", [[NAN, 1], [1.5, 2], [2.5, 3]], "column 1 (labels)"),
        (",1,2\n1.5,2,3\n", [[NAN, 1, 2], [1.5, 2, 3]], ""),
        ("#VALUE!,1\n1.5,2\n", [[NAN, 1], [1.5, 2]], ""),
        ("1.5,2\n# 9,9\n,\n3,4\n", [[1.5, 2], [3, 4]], "line 2 (commented out), line 3 (empty)"),
        ("# a,b\n1,5\n2,25\n", [[1, 5], [2, 25]], "line 1 (the header)"),
        (",a\n0,1.5\n1,2.5\n", [[1.5], [2.5]], "column 1 (an index)"),
        ("n,a\ncat,1.5\ndog,2\nTotal,3.5\n", [[1.5], [2]], "line 4 (a total)"),
        ("n,a\ncat,1.5\ndog,2\nmean,9\n", [[1.5], [2], [9]], "column 'n' (labels)"),
        ("0\n5\n7\n", [[0], [5], [7]], "line 1 is read as a sample"),
        ("1\xa0234,5\t2\n2\u202f345,5\t3\n", [[1234.5, 2], [2345.5, 3]], ""),
        ("1\xa0234.5\n2\xa0345.5\n", [[1234.5], [2345.5]], ""),
        ("# made by me\n,0,1\n,2.5,3\n,4,5\n", [[0, 1], [2.5, 3], [4, 5]], "column 1 (empty)"),
        ("name a\ncat 3,75\n", [[3.75]], "column 'name' (labels)"),
        ("1,5 2,5\n3,5 4,5\n", [[1.5, 2.5], [3.5, 4.5]], ""),
        ("1.234,5;20.000\n0,5;3\n", [[1234.5, 20000], [0.5, 3]], ""),
        ("1,5;0.25\n2,5;3.75\n", [[1.5, 0.25], [2.5, 3.75]], ""),
        ("(2.25),1.5\n3,7.5-\n", [[-2.25, 1.5], [3, -7.5]], ""),
        ("a\n–1.5\n".encode("cp1252"), [[-1.5]], "line 1 (the header)"),
        ("−1.5\n∞\n", [[-1.5], [np.inf]], ""),
    ],
)
def test_what_is_left_out_is_told(text, expected, note):
    assert_reads(text, expected)
    assert note in read(text)[1] and bool(note) == bool(read(text)[1])


@pytest.mark.parametrize(
    "text, message",
    [
        ("step,loss\n10,1.5\n20,2.5\n", "column 'step' may be an index or numbers to test"),
        ("0,1.5\n1,2.5\n", "column 1 may be an index"),
        ("name,date,a\ncat,45306,1.5\n", "column 'date' may be an index"),
        (",0,1\n0.5,1.5,2.5\n", "line 1 starts with an empty cell, so it may be a header"),
        ("a,b\ntensor(1.5),2\ntensor(2.5),3\n", "line 2: 'tensor(1.5)' is not a number"),
        ("a,b\n12%,2\n13%,3\n", "line 2: '12%' is not a number"),
        ("$1.5\n2.5\n", "line 1: '$1.5' is neither a number nor"),
        ("oops,,2\n1.5,2,3\n2.5,2,3\n", "line 1: 'oops' is not a number"),
        ("name,a,b\ncat,1\ndog,1,2\ncow,1,2\n", "line 3 has 3 cells, but line 2 has 2"),
        ('1.5,"cat\n2.5,dog\n3.5,cow\n', "line 1: unexpected end of data"),
        ('My report\n""\n1.5\n', "line 2 may be a missing value, or a blank row"),
        ("a,b\n1,05\n", "may be two columns"),
        ("cat 3,75\ndog 1,5\n", "its comma may be a separator or a decimal one"),
        ("1,5;20.000\n", "the point of '20.000' may be a decimal one or mark thousands"),
        ("(2.25),-1.5\n", "'(2.25)' may be negative or not"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(text, message):
    with pytest.raises(ValueError) as error:
        read(text)
    assert message in str(error.value)


def test_arguments_cannot_share_columns_that_have_no_names():
    with pytest.raises(ValueError, match="no header says which column is x"):
        read("1.5,2\n3,4\n", shared=True)
    assert_reads("1.5,2\n3,4\n", [[1.5, 2], [3, 4]], shared=True, column="*")
    assert_reads("# logits\n1.5\n3\n", [[1.5], [3]], shared=True)


def test_a_name_is_found_above_a_row_of_units():
    assert_reads("Values,\nx,y\nmetre,second\n1.5,2\n", [[2]], name="y", shared=True)
