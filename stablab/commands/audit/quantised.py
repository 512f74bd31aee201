"""An audit in a storage format: each layer's noise, beside that of well-behaved data."""

import gc
import math
from functools import cache

import numpy as np

from stablab.commands.rows import located
from stablab.recipes import Recipe, alone, quantised
from stablab.results.audit import Advice, ModuleRow, OutlierChannels, Run
from stablab.results.rows import VERDICTS, Blame, Number, Verdict, jsonable
from stablab.tracing.torch.watch.model import Model
from stablab.tracing.torch.watch.precision import outermost
from stablab.tracing.torch.watch.quantising import Layer, Product

BIT = 20 * math.log10(2)  # decibels. One bit lost is inaccurate, and two are unstable
_LUCK = 20  # decibels that one number may lose by chance; n of them, this over √n
_MOST_RUNS = 3


@cache
def expected_sqnr(recipe: Recipe) -> float:
    """That of a product of normal matrices."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    exact, found = a @ b.T, quantised(a, recipe).values @ quantised(b, recipe).values.T
    return float(20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(found - exact)))


def quantised_run(model: Model, recipe: Recipe) -> Run:
    """The run, with the layers to keep wide if any has a finding."""
    keep = model.kept
    first = last = _run(model, recipe, keep, shares=True)
    for _ in range(_MOST_RUNS):
        if not (failing := _failing(last)):
            break
        gc.collect()  # its hooks keep the last copy of the model alive
        layers = [row.module for row in last.results]
        more = [name and alone(name, layers) for name in failing]
        last = _run(model, recipe, keep := outermost([*keep, *more]))
    if last is not first:
        left = _failing(last)
        first.advice = Advice(
            keep=keep,
            wide=[],
            verified=not left,
            output_error=last.output_error,
            still_failing=left,
        )
    return first


def _failing(run: Run) -> list[str]:
    return [row.module for row in run.results if row.verdict != "stable"]


def _run(model: Model, recipe: Recipe, keep: list[str], shares: bool = False) -> Run:
    found = model.quantise(recipe, keep, shares)
    ranked = sorted(found.layers.items(), key=lambda item: _rank(item[1], recipe), reverse=True)
    rows = [_row(name, layer, recipe) for name, layer in ranked]
    return Run(
        dtype=recipe.name,
        mode="quantised",
        verdict=max((row.verdict for row in rows), key=VERDICTS.index, default="stable"),
        first_failure=next((row.module for row in rows if row.verdict == "unstable"), None),
        output_error=jsonable(float(f"{10 ** (-found.outputs.sqnr / 20):.3g}")),
        gradients_finite=found.gradients_finite,
        gradient_underflow=None,
        loss_scale=None,
        scaled_underflow=None,
        kept=found.kept,
        recipe=recipe.summary,
        expected_sqnr=round(expected_sqnr(recipe), 1),
        results=rows,
    )


def _loss(product: Product, recipe: Recipe) -> float:
    """How many decibels it is below well-behaved data, beyond chance."""
    return expected_sqnr(recipe) - product.sqnr - _LUCK / math.sqrt(product.size)


def _worst(layer: Layer, recipe: Recipe) -> Product:
    """A forward product comes first if it is as bad, since it may have spoilt the backward ones."""
    ends = (layer.forward, layer.backward)
    worst = [max(own, key=lambda x: _loss(x, recipe)) for own in ends if own]
    return max(worst, key=lambda x: VERDICTS.index(_verdict(x, recipe)))


def _verdict(product: Product, recipe: Recipe) -> Verdict:
    bits = _loss(product, recipe) / BIT
    return "unstable" if bits > 2 else "inaccurate" if bits > 1 else "stable"


def _rank(layer: Layer, recipe: Recipe) -> tuple[int, bool, float, float]:
    """By verdict, failing values first; then by share of the output error, or else by noise."""
    worst = _worst(layer, recipe)
    level = VERDICTS.index(_verdict(worst, recipe))
    fails_forward = level > 0 and any(x is worst for x in layer.forward)
    share = 1 if layer.error_share is None else layer.error_share  # an unknown one may be any
    return level, fails_forward, share, _loss(worst, recipe)


def _decibels(value: float) -> Number:
    return jsonable(round(value, 1))


def _row(name: str, layer: Layer, recipe: Recipe) -> ModuleRow:
    worst, outliers = _worst(layer, recipe), max(layer.outliers, default=None)
    own = min(layer.forward or layer.backward)
    # A module that cannot be run twice has only its products to show.
    sqnr = layer.output.sqnr if layer.output.signal or layer.output.error else own.sqnr
    row = ModuleRow(
        module=name,
        type=layer.kind,
        dtype=recipe.name,
        mode="quantised",
        verdict=_verdict(worst, recipe),
        nonfinite=0,
        local_error=jsonable(float(f"{10 ** (-sqnr / 20):.3g}")),
        sqnr=_decibels(sqnr),
        product_sqnr=_decibels(own.sqnr),
        gradient_sqnr=_decibels(min(layer.backward).sqnr) if layer.backward else None,
        saturated=layer.saturated / max(layer.elements, 1),
        flushed=layer.flushed / max(layer.elements, 1),
        outliers=None,
        error_share=None if layer.error_share is None else float(f"{layer.error_share:.3g}"),
    )
    if outliers:
        ratio = jsonable(float(f"{outliers.ratio:.3g}"))
        row.outliers = OutlierChannels(outliers.operand, [*outliers.channels], ratio)
    if row.verdict != "stable":
        is_value = any(x is worst for x in layer.forward)
        row.quantity, row.kinds = "value" if is_value else "gradient", ["quantisation"]
        what = "a product" if is_value else "a product of its backward pass"
        outcome = (
            f"has {worst.sqnr:.1f} dB" if worst.sqnr > -math.inf else "is NaN, inf or all noise"
        )
        row.explanation = f"{what} {outcome}, where normal data has {expected_sqnr(recipe):.1f}"
        if worst.origin:
            file, source, columns = located(worst.origin)
            row.blame = [Blame(file, worst.origin.line, source, row.kinds[0], columns, outcome)]
    return row
