"""The catalogue: each family's file lists its ops."""

from stablab.errors import unknown
from stablab.ops import (
    attention,
    categoricals,
    complexes,
    exponentials,
    geometry,
    layers,
    linear_systems,
    losses,
    matrices,
    max_norm,
    metrics,
    monotonic,
    norms,
    projections,
    quantisation,
    scans,
    schedules,
    sigmoids,
    training,
)
from stablab.ops.op import Op

CATALOGUE: dict[str, Op] = {
    op.name: op
    for family in (
        exponentials,
        categoricals,
        sigmoids,
        losses,
        scans,
        monotonic,
        projections,
        layers,
        attention,
        norms,
        geometry,
        matrices,
        linear_systems,
        training,
        max_norm,
        schedules,
        metrics,
        complexes,
        quantisation,
    )
    for op in family.OPS
}


def op_named(name: str) -> Op:
    if name not in CATALOGUE:
        raise unknown("op", name, CATALOGUE)
    return CATALOGUE[name]
