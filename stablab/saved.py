"""Running a saved study."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from stablab import api
from stablab.analysis.lab import Progress
from stablab.isolation import Isolation, within
from stablab.result import Result
from stablab.studyfile import CONTROL_KEYS, SavedStudy


def overridden(study: SavedStudy, flags: Mapping[str, Any]) -> SavedStudy:
    """With the flags that were given in place of its own keys; tables are merged by name."""
    options, controls = dict(study.options), dict(study.controls)
    for key, value in flags.items():
        own = controls if key in CONTROL_KEYS else options
        if isinstance(value, dict) and isinstance(own.get(key), dict):
            own[key] = {**own[key], **value}
        elif value is not None:
            own[key] = value
    return replace(study, options=options, controls=controls)


def measure(
    study: SavedStudy, progress: Progress | None = None, isolation: Isolation | None = None
) -> Result:
    """In `isolation`, a study that hangs or crashes is only an error."""
    work, timeout = partial(_measure, study), study.controls.get("timeout")
    return isolation.call(work, timeout, progress) if isolation else within(timeout, work, progress)


def _measure(study: SavedStudy, progress: Progress | None) -> Result:
    command = api.compare if study.command == "compare" else api.sweep
    with study.own_imports():
        result = command(*study.targets, progress=progress, **study.options)
    result.name = study.name
    return result
