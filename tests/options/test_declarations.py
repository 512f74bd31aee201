"""An option is one declaration, from which the flag, the keyword and the study key all follow."""

import inspect
import re
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

import stablab
from stablab.cli import flags
from stablab.inputs.kinds import KINDS
from stablab.options import declarations, parsers
from stablab.options.declarations import SWEEP
from stablab.options.option import Option, OptionSet
from stablab.options.study import Study


class WithSteps(declarations.StudyOptions, total=False):
    steps: Annotated[int, Option(parsers.whole(1), "N", "Times to repeat the update.", 3)]


STEPS = OptionSet(WithSteps, elsewhere={})


def test_one_declaration_is_a_flag():
    app = typer.Typer(rich_markup_mode=None)

    @app.command()
    @flags.takes(STEPS)
    def command(**options):
        print(STEPS.parse(options).steps * 2)

    printed = [CliRunner().invoke(app, words).output for words in ("", "--steps 21", "--help")]
    assert printed[:2] == ["6\n", "42\n"]
    assert "Times to repeat the update. Default: 3." in printed[2]


def test_one_declaration_is_a_keyword():
    @STEPS.documents
    def function(target, **options):
        """Do it."""

    steps = inspect.signature(function).parameters["steps"]
    assert (steps.default, steps.annotation) == (3, int)
    assert "steps: Times to repeat the update." in function.__doc__
    with pytest.raises(stablab.StablabError, match="steps must be a whole number from 1 up"):
        STEPS.parse({"steps": 0})


@pytest.mark.parametrize(
    "name, has, lacks",
    [
        ("evaluate", "target at cotangent", "range"),
        ("sweep", "range timeout out progress", "budget"),
        ("compare", "targets reference no_plot", "fail_if_worse"),
        ("hunt", "samples budget", "vary"),
        ("explain", "at budget", "write"),
        ("fix", "budget write", "exhaustive"),
        ("audit", "example_inputs mode out", "samples"),
        ("assert_stable", "fail_on max_ulp fail_if_worse timeout", "out"),
    ],
)
def test_a_public_function_lists_its_parameters(name, has, lacks):
    parameters = inspect.signature(getattr(stablab, name)).parameters
    assert {"dtype", "seed", *has.split()} <= parameters.keys() - {lacks}
    assert lacks not in parameters and "options" not in parameters


def test_a_study_cannot_be_changed():
    study = Study.of("exp", seed=3)
    with pytest.raises(AttributeError, match="read-only"):
        study.seed = 4
    assert (study.replace(seed=5).seed, study.seed) == (5, 3)


def test_the_help_of_domain_lists_every_kind():
    # It cannot be built from KINDS, which would load NumPy for `--help`.
    listed = SWEEP.options["domain"].help.partition(": ")[2].partition(".")[0]
    assert sorted(re.split(", | or ", listed)) == sorted(KINDS)
