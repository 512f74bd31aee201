"""Arrays from users' files: .npy, .npz, .safetensors and CSV. Pickles are never loaded."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.formats import Array
from stablab.inputs import tables

MAX_NUMBERS = 2**27  # in one array: a GiB of float64
MAX_TEXT_BYTES = 2**27
_MAX_HEADER_BYTES = 10**8
_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DAMAGE = (
    ValueError,
    EOFError,
    KeyError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_NO_PICKLES = "stablab never loads those, since they can run code. Save it as .npy or .safetensors"


def read_array(
    path: str | Path,
    name: str,
    single: bool = False,
    shared: bool = False,
    note: Callable[[str], None] = lambda _: None,
) -> Array:
    """The array for argument `name`: int64 if the file holds integers, else float64.

    `FILE:KEY` picks an array or a column. With `single`, the file is one value, not samples.
    With `shared`, other arguments come from the same file. `note` is told what a table holds
    besides the samples.
    """
    file, key = _split(str(path))
    try:
        if not file.is_file():
            raise StablabError(f"no such file for {name}: {file}")
        with file.open("rb") as stream:
            start = stream.read(16)
            stream.seek(0)
            if read := _binary_reader(file, start):
                return _widened(read(stream, lambda keys: _choose(keys, key, name)))
            if file.stat().st_size > MAX_TEXT_BYTES:
                raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text")
            table = tables.read(
                stream.read(), name, key, shared, lambda text: note(f"{file}: {text}")
            )
    except OSError as error:
        raise StablabError(f"cannot read {file}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise StablabError(f"cannot read {file}: {error}") from error
    return table.squeeze() if single else table[:, 0] if table.shape[1] == 1 else table


def _split(path: str) -> tuple[Path, str | None]:
    place, _, key = path.rpartition(":")
    try:
        keyed = bool(place) and not Path(path).exists() and Path(place).expanduser().is_file()
        return (Path(place).expanduser(), key) if keyed else (Path(path).expanduser(), None)
    except (OSError, RuntimeError, ValueError):
        return Path(path), None


def _choose(keys: Collection[str], key: str | None, name: str) -> str:
    if key is not None and key not in keys:
        raise ValueError(unknown("array", key, keys))
    if key is None and name not in keys and len(keys) != 1:
        raise ValueError(f"{unknown('array', name, keys)} Pick one as {name}=FILE:KEY")
    return key or (name if name in keys else next(iter(keys)))


_Chooser = Callable[[Collection[str]], str]


def _binary_reader(file: Path, start: bytes) -> Callable[[IO[bytes], _Chooser], Array] | None:
    """By what the file starts with, whatever it is called. None for text."""
    if start.startswith(b"\x93NUMPY"):
        return lambda stream, choose: _npy(stream)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _npz
    if start[4:9] == b"\0\0\0\0{":
        return _safetensors
    if start[:1] == b"\x80" or file.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):
        raise ValueError(f"it is a pickle. {_NO_PICKLES}")
    if file.suffix.lower() in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"it is not a {file.suffix.lower()} file")
    return None


def _npy(stream: IO[bytes]) -> Array:
    npy = np.lib.format
    first = npy.read_magic(stream) == (1, 0)
    shape, by_columns, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
        stream
    )
    if dtype.hasobject:
        raise ValueError(f"it holds pickled objects. {_NO_PICKLES}")
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names:
        dtype = _dtype_named("bfloat16")  # NumPy saves it without its name
    elif dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype} values, not real numbers of a known type")
    return _numbers(stream, dtype, shape, "F" if by_columns else "C")


def _npz(stream: IO[bytes], choose: _Chooser) -> Array:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if any(name.endswith(".pkl") for name in names):
            raise ValueError(f"it is a PyTorch pickle. {_NO_PICKLES}")
        keys = [name.removesuffix(".npy") for name in names if name.endswith(".npy")]
        if not keys:
            raise ValueError("it is an archive without .npy arrays. Save a spreadsheet as CSV")
        with archive.open(f"{choose(keys)}.npy") as member:
            return _npy(member)


def _safetensors(stream: IO[bytes], choose: _Chooser) -> Array:
    """Read here, since the library cannot give NumPy a bfloat16 tensor without the whole file."""
    if (length := int.from_bytes(stream.read(8), "little")) > _MAX_HEADER_BYTES:
        raise ValueError("its header is damaged")
    header = json.loads(stream.read(length))
    entry = header[choose([key for key in header if key != "__metadata__"])]
    if entry["dtype"] not in _SAFETENSORS_TYPES:
        raise ValueError(f"it holds {entry['dtype']} values, not real numbers of a known type")
    dtype, (start, end) = _dtype_named(_SAFETENSORS_TYPES[entry["dtype"]]), entry["data_offsets"]
    if start < 0 or end - start != math.prod(entry["shape"]) * dtype.itemsize:
        raise ValueError("its header is damaged")
    stream.seek(8 + length + start)
    return _numbers(stream, dtype, entry["shape"], "C")


def _dtype_named(name: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def _numbers(stream: IO[bytes], dtype: np.dtype[Any], shape: Collection[int], order: Any) -> Array:
    if min(shape, default=0) < 0:
        raise ValueError("its header is damaged")
    if (count := math.prod(shape)) > MAX_NUMBERS:
        raise ValueError(f"it holds {count:,} numbers, over the limit of {MAX_NUMBERS:,}")
    if len(raw := stream.read(count * dtype.itemsize)) < count * dtype.itemsize:
        raise ValueError("it is cut short")
    return np.frombuffer(raw, dtype).reshape(tuple(shape), order=order)


def _widened(array: Array) -> Array:
    whole = array.dtype.kind in "biu" and int(array.max(initial=0)) < 2**63
    with np.errstate(all="ignore"):
        return np.array(array, np.int64 if whole else np.float64, order="C")
