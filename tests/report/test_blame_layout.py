"""Carets under blamed source, at 80 columns."""

import io

import pytest
from rich.console import Console

from stablab.report.terminal import blame, emit
from stablab.results.rows import Blame

LONG = "words that are far too many to fit on one line beside any carets at all"


def shown(source, *marks):
    entries = [
        Blame("f.py", 1, source, "", (at := source.index(part), at + len(part)), detail)
        for part, detail in marks
    ]
    emit(blame(entries), console := Console(file=io.StringIO(), width=80))
    lines = console.file.getvalue().splitlines()[2:]
    assert all(0 < len(line) <= 80 for line in lines)
    return lines


def marked(lines):
    rows = (zip(lines[0], line, strict=False) for line in lines[1:] if "^" in line)
    return ["".join(c for c, mark in row if mark == "^") for row in rows]


def test_each_expression_has_one_row_with_its_words_in_the_order_that_they_run():
    marks = ("exp(y) - 1", LONG), ("exp(y)", "rounds"), ("log(exp(y) - 1)", "gives -inf")
    lines = shown("return log(exp(y) - 1)", *marks)
    assert marked(lines) == ["exp(y)", "exp(y) - 1", "log(exp(y) - 1)"]
    assert not any(line.endswith("^") for line in lines)


def test_two_remarks_on_one_expression_share_their_carets():
    lines = shown("return a - b", ("a - b", "cancels"), ("a - b", "rounds"))
    assert lines[1:] == ["           ^^^^^ cancels; rounds"]


@pytest.mark.parametrize("before", [0, 5, 30])
def test_carets_stay_under_the_culprit_on_a_line_wider_than_the_screen(before):
    source = "return " + "a + " * before + "exp(x)" + " + b" * 30
    assert marked(shown(source, ("exp(x)", LONG))) == ["exp(x)"]


def test_without_source_there_are_only_the_words():
    assert shown("", ("", "overflows")) == ["    overflows"]
