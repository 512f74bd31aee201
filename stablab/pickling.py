"""Sending users' functions to another process."""

import marshal
from types import CodeType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """cloudpickle may drop a function's file name, which blame and notes quote."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)
