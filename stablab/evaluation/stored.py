"""A witness's arrays in a file, where they are too large for a document or a command line.

The file is written to the cache. Saving a result copies it beside that.
"""

import hashlib
import io
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.inputs.files import read_array
from stablab.results.rows import is_complex, is_stored
from stablab.storage import cache_folder, remove_older, write_atomically
from stablab.tracing.calling import as_pairs

MOST_LISTED = 4096  # elements of one array
_KEPT_DAYS = 7


def store(arrays: Mapping[str, Array]) -> dict[str, str]:
    """Write the arrays as .npz. Returns "@FILE:KEY" for each, which `--at` takes."""
    keys = [re.sub(r"\W", "-", name) for name in arrays]  # as a file's name may have them
    keys = [f"{key}-{n}" if keys.count(key) > 1 else key for n, key in enumerate(keys)]
    narrow = dict(zip(keys, map(_narrowed, arrays.values()), strict=True))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:  # undated, unlike np.savez's
        for key, x in narrow.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.save(member, x)
    digest = hashlib.sha256(file.getbuffer()).hexdigest()
    path = cache_folder() / "witnesses" / f"witness-{digest[:12]}.npz"
    remove_older(path.parent.glob("witness-*.npz"), _KEPT_DAYS)
    try:
        write_atomically(path, file.getvalue(), durable=False)
    except StablabError:  # CI often has no home folder
        path = Path(tempfile.mkdtemp(prefix="stablab-"), path.name)
        write_atomically(path, file.getvalue(), durable=False)
    return {name: f"@{path}:{key}" for name, key in zip(arrays, narrow, strict=True)}


def _narrowed(x: Array) -> Array:
    with np.errstate(over="ignore"):
        single = x.astype(np.float32) if x.dtype.kind == "f" else x
    return single if np.array_equal(single, x, equal_nan=True) else x


def loaded(value: Any) -> Array:
    """One of a witness's arrays, from its list of numbers or its file; as pairs, if complex."""
    if is_stored(value):
        return as_pairs(read_array(value[1:], "the witness")).astype(float)
    listed = np.array(value, object)
    return as_pairs(np.array(value, complex if any(map(is_complex, listed.flat)) else float))
