"""What each argument of a function is: its shape, its range and the kind of number it holds."""

from collections.abc import Mapping

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.ops.op import DEFAULT_LENGTH, Argument
from stablab.options.study import Study

_INTEGER_RANGE = (0, DEFAULT_LENGTH - 1)  # valid labels for a row of the default length


def infer_arguments(
    study: Study, declared: Mapping[str, Argument | None], generated: Mapping[str, Array]
) -> dict[str, Argument]:
    """Each argument, from the study's options and samples, and else from what its op `declared`.

    It calls no function. `generated` has a few draws of the user's generator.
    """
    samples = {**generated, **study.data}
    has_floats = any(name not in samples or samples[name].dtype.kind == "f" for name in declared)
    arguments = {}
    for name, own in declared.items():
        default = own or Argument()
        has_integer_samples = name in samples and samples[name].dtype.kind == "i"
        integer = default.integer or name in study.integer
        integer |= has_integer_samples and has_floats and own is None
        for values in (samples.get(name), study.at.get(name)) if integer else ():
            if values is not None and not np.all(np.isfinite(values) & (values == values.round())):
                raise StablabError(f"{name} holds integers, but was given other numbers")
        if (shape := study.given_shape(name)) is None:
            shape = samples[name].shape[1:] if name in samples else study.shape.get(name)
        arguments[name] = Argument(
            default.shape if shape is None else shape,
            _INTEGER_RANGE if integer and not default.integer else default.range,
            integer,
        )
    return arguments
