"""Class labels: drawing valid ones, and refusing others."""

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array, Shape
from stablab.inputs.argument import Argument


def labels_for(rows: int) -> Argument:
    """The op's `constrain` takes these modulo its number of classes."""
    return Argument((rows,), (0, 4095), integer=True)


def check_labels(labels: Array, shape: Shape, classes: int) -> None:
    if labels.shape != shape:
        raise StablabError(
            f"labels must have shape {shape}, one for each row, but have shape {labels.shape}"
        )
    # Only the real call looks: in a trace, the question would become a branch of the formula.
    if type(labels) is np.ndarray and not 0 <= labels.min() <= labels.max() < classes:
        raise StablabError(f"with {classes} classes, labels must be from 0 to {classes - 1}")
