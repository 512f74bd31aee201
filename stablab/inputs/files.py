"""Arrays from users' files. Pickles are never loaded."""

from pathlib import Path

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array


def read_array(path: str | Path, name: str) -> Array:
    """The array for argument `name`: int64 if the file holds integers, else float64."""
    file = Path(path)
    if not file.is_file():
        raise StablabError(f"no such file for {name}: {file}")
    try:
        array = np.load(file, allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise StablabError(f"cannot read {file} as a .npy file: {error}") from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise StablabError(f"{file} does not hold one array of real numbers")
    return np.array(array, np.float64 if array.dtype.kind == "f" else np.int64, order="C")
