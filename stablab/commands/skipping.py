"""Leaving out the formats that a function refuses, unless the user asked for them."""

from collections.abc import Callable

from stablab.evaluation.function import FormatRefused
from stablab.fenv import ieee_mode
from stablab.options.study import Study
from stablab.results.result import Result


@ieee_mode()
def in_accepted_formats(run: Callable[[Study], Result], study: Study) -> Result:
    """Run a study; and again without each format that its function refuses, with a note."""
    skipped: list[str] = []
    while True:
        try:
            result = run(study)
        except FormatRefused as error:
            study = study.replace(dtype=tuple(fmt for fmt in study.dtype if fmt != error.fmt))
            if "dtype" in study.given or not study.dtype:
                raise
            skipped.append(f"{error.fmt.name} is skipped: {error}")
        else:
            result.notes[:0] = skipped
            return result
