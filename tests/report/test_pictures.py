"""What the pictures show, and that it is what the text says."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest
from checks import ROOT, row_of
from matplotlib.text import Text
from msgspec.structs import replace

import stablab
from stablab.errors import StablabError
from stablab.report import files, pictures
from stablab.report.scale import Scale
from stablab.results.result import Curves, ErrorMap, combine_studies, split_studies

QUICK = {"grad": False, "jobs": 1}


def words(figure):
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.fixture(scope="module")
def softplus():
    return stablab.sweep("softplus:naive", dtype=["float16", "float32"], samples=512, **QUICK)


def test_the_title_and_the_marked_edge_are_those_of_the_text(softplus):
    figure = softplus.plot()
    assert softplus.results[0].where == [f"x ≥ {math.log(65504):.4g}"]
    assert figure.title.endswith("Overflow in float16: x ≥ 11.09")
    assert {"11.09", "typical inputs", "plausible inputs"} <= {*words(figure)}


def test_one_picture_has_the_edge_of_every_format(softplus):
    edges = {f"{math.log(np.finfo(x).max):.4g}" for x in (np.float16, np.float32)}
    assert edges <= {*words(softplus.plot("formats"))}
    with pytest.raises(StablabError, match="Choose from formats, float16, float32"):
        softplus.plot("float64")


def test_the_axis_goes_to_where_the_error_changes(softplus):
    texts = softplus.plot("float32").axes[0].texts
    edge = next(text.xy[0] for text in texts if text.get_text() == "88.72")
    assert 0.5 < edge < 0.85
    values = np.geomspace(1e-38, 1e4, 50)
    even, focused = Scale(values), Scale(values, [(88.7, 1)])
    assert even(1) > 0.75 and focused(1) < 0.35 and focused(1000) - focused(10) > 0.6
    assert (np.diff(focused(values)) > 0).all()


def test_sizes_at_which_nothing_happens_get_little_room():
    sizes = np.geomspace(1e-300, 1e4, 200)
    scale = Scale([*-sizes, *sizes], [(88.7, 1)], quiet=0.5)
    assert 0.02 < scale(0.5) - scale(-0.5) < 0.1


def test_the_name_of_a_mark_is_clear_of_the_edge_beside_it(softplus):
    texts = {x.get_text(): x for x in softplus.plot("float16").axes[0].texts}
    assert texts["exp overflows"].get_position()[0] > texts["11.09"].xy[0] + 0.01


def test_typical_inputs_are_shaded_within_the_plausible_ones(softplus):
    reaches = next(x for x in softplus.curves.error if x.row == 1).reaches
    assert np.abs(reaches["typical"]).max() < 5 < 1e3 < np.abs(reaches["plausible"]).max() <= 1e4


def entropy(logits):
    weights = np.exp(logits - np.max(logits))
    probs = weights / np.sum(weights)
    return -np.sum(probs * np.log(probs))


def variance(x):
    return np.mean(x * x) - np.mean(x) ** 2


def log_volume(sides):
    return np.log(np.prod(sides))


def log_volume_by_turns(sides):
    volume = sides[0]
    for side in sides[1:]:
        volume = volume * side
    return np.log(volume)


def log_cosh(guess, wanted):
    residual = guess - wanted
    return np.log(np.cosh(residual) + 1)


@pytest.mark.parametrize(
    ("function", "ranges", "axis", "least", "most"),
    [
        # A probability rounds to zero below 2⁻¹⁵⁰, and a row has 8 of them.
        (entropy, {"logits": (-200, 200)}, "range of logits", math.log(2**150 / 8), 115),
        (log_volume, {"sides": (1, 1e8)}, "largest running product of sides", 2.0**128, 1e40),
        (log_volume_by_turns, {"sides": (1, 1e8)}, "largest volume", 2.0**128, 1e40),
        (log_cosh, {"guess": (-99, 99), "wanted": (-99, 99)}, "|residual|", 88.7, 91),
        # It loses the square of this ratio, of 2²⁴ in all.
        (variance, {"x": (-1e4, 1e4)}, "offset / spread of x", 2**3, 2**12),
    ],
)
def test_a_users_function_is_plotted_against_what_drives_its_fault(
    function, ranges, axis, least, most
):
    shapes = dict.fromkeys(ranges, 8)
    result = stablab.sweep(
        function, dtype="float32", range=ranges, shape=shapes, samples=600, **QUICK
    )
    ((region,),) = [row.regions for row in result.results]
    ((low, high),) = region.spans
    assert (region.axis, high) == (axis, None) and least < low < most
    assert result.results[0].where == [region.describe()]
    assert axis in words(result.plot(result.results[0]))


def test_a_fault_that_nothing_explains_is_still_plotted_against_its_blamed_step():
    def ratio(x):
        weights = np.exp(x / 2)
        return weights / np.sum(weights)

    result = stablab.sweep(ratio, dtype="float16", range={"x": (30, 90)}, samples=64, **QUICK)
    (curve,) = [x for x in result.curves.error if x.is_driver]
    assert (result.results[0].where, curve.axis) == (["at 64 of 64 inputs"], "largest x / 2")
    assert curve.marks["exp overflows"] == pytest.approx(math.log(65504), 1e-5)
    assert not any("exp overflows" in x.marks for x in result.curves.error if not x.is_driver)


def test_a_function_whose_source_cannot_be_read_has_a_driver_too():
    function = eval("lambda x: np.log(np.sum(np.exp(x - x[0])))")
    result = stablab.sweep(function, dtype="float16", samples=100, **QUICK)
    assert result.results[0].verdict == "unstable" and result.results[0].regions


def test_two_arguments_that_matter_together_get_a_map():
    def mean_size(a, b):
        return np.sqrt(a * b)

    ranges = {"a": (1, 6e4), "b": (1, 6e4)}
    result = stablab.sweep(mean_size, dtype="float16", range=ranges, samples=1000, **QUICK)
    (plane,) = result.curves.planes
    products = np.outer(*plane.edges[::-1])
    failing = np.array(plane.failing, float)
    assert np.nanmax(failing[products[1:, 1:] < 6e4]) == 0
    assert np.nanmin(failing[products[:-1, :-1] > 7e4]) == 100
    assert any(text.startswith("Both a and b matter") for text in words(result.plot()))


def test_a_region_has_the_kind_of_its_own_failures():
    result = stablab.sweep("variance:one_pass", dtype="float32", samples=600, **QUICK)
    row = row_of(result)
    assert (row.kinds[0], row.regions[0].kind) == ("overflow", "cancellation")
    assert "Cancellation in float32: mean / spread ≥" in result.plot().title
    row = row_of(stablab.sweep("log_softmax:naive", dtype="float32", shape={"x": 8}, **QUICK))
    assert (row.regions[0].axis, row.kinds_where[0]) == ("largest logit", "overflow")


def test_a_maps_title_says_where_the_error_stands_out(softplus):
    def title(errors):
        found = ErrorMap(0, [16, 12], (4, 4), errors.tolist())
        return replace(softplus, curves=Curves(maps=[found])).plot("float16-map").title

    errors = np.full((4, 3), 1e-3)
    assert "no part of an array stands out" in title(errors)
    errors[3] = 0.1
    assert title(errors).endswith("at index 12 to 15 on axis 0 (0.1 against 0.001)")


def test_joined_studies_keep_the_pictures_of_their_findings(softplus):
    stable = stablab.sweep("softplus:stable", dtype="float16", samples=32, **QUICK)
    joined = combine_studies("scan", [replace(stable, name="a"), replace(softplus, name="b")], {})
    row = joined.results[2]
    assert pictures.of_finding(joined, joined.results[0]) is None
    assert "88.72" in words(joined.plot(row))
    assert pictures.of_finding(split_studies(joined)[1], row) == pictures.of_finding(joined, row)


def test_an_svg_is_repeatable_replaces_the_png_and_spares_a_users_own(softplus, tmp_path):
    odd = [replace(row, target="<b>$x^{$.py:--f") for row in softplus.results]
    result = replace(softplus, results=odd, curves=Curves(softplus.curves.error[:1]))
    files.Destination(tmp_path, "png").save(result)
    _, svg = files.Destination(tmp_path, "svg").save(result)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["float16.svg", "result.json"]
    assert ElementTree.parse(svg).getroot().tag.endswith("svg")
    first = svg.read_bytes()
    assert files.Destination(tmp_path, "svg").save(result)[1].read_bytes() == first
    svg.write_text("<?xml version='1.0'?><svg/>")
    with pytest.raises(StablabError, match="is not a stablab plot"):
        files.Destination(tmp_path, "svg").save(result)


def test_a_notebook_gets_an_escaped_table_and_a_figure_that_shows_itself(softplus):
    odd = [replace(row, target="<script>.py:f") for row in softplus.results]
    html = replace(softplus, results=odd, notes=["<img src=x>"])._repr_html_()
    cells = [
        "".join(x.itertext()) for x in ElementTree.fromstring(html.replace("<br>", "")).iter("td")
    ]
    assert cells[1] == "unstable overflow: x ≥ 11.09 (plausible)"
    assert "<script" not in html and "<img" not in html
    assert softplus.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(("command", "finding"), [("sweep", "Cancellation"), ("audit", "float16")])
def test_what_release_0_1_0_saved_is_drawn_and_tabled(command, finding):
    result = files.load_any(ROOT / "tests/released/e7c34a7/results" / command / "result.json")
    assert finding in result.plot().title
    assert result._repr_html_().count("<tr>") > 1


def test_a_driver_never_takes_the_place_of_a_sweeps_axis():
    def total(input):
        return np.log(np.sum(np.exp(input)))

    def renamed(x):
        return np.log(np.sum(np.exp(x)))

    clashing, plain = (
        stablab.sweep(f, dtype="float16", range={k: (-5, 60)}, samples=300, **QUICK).curves.error
        for f, k in ((total, "input"), (renamed, "x"))
    )
    assert [x.axis for x in plain] == ["largest input", "row length", "largest x"]
    assert [(x.x, x.is_driver) for x in clashing] == [(x.x, x.is_driver) for x in plain]


def test_a_region_holds_its_witness_though_only_some_inputs_are_kept(monkeypatch):
    monkeypatch.setattr("stablab.commands.sweep.points._MOST_POINTS", 100)

    def total(x):
        return np.log(np.sum(np.exp(x)))

    row = row_of(stablab.sweep(total, dtype="float32", range={"x": (-9, 999)}, **QUICK))
    ((low, high),) = row.regions[0].spans
    assert (row.regions[0].axis, high) == ("largest x", None)
    assert low <= np.max(row.witness.inputs["x"])


def test_a_title_names_the_fault_at_its_edge():
    # At a mean of 7 spreads, squares are far below 65504. They overflow further along the axis.
    result = stablab.sweep("variance:one_pass", dtype="float16", samples=600, **QUICK)
    assert "Cancellation in float16: mean / spread ≥" in result.plot().title
