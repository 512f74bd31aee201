"""Arrays from users' files: .npy, .npz, .safetensors and CSV. Pickles are never loaded."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from stablab.errors import StablabError, unknown
from stablab.formats import BFLOAT16, Array
from stablab.inputs import tables

MAX_NUMBERS = 2**27  # in one array: a GiB of float64
MAX_TEXT_BYTES = 2**27
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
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
    """The array for argument `name`: boolean, int64 or complex if the file's is, else float64.

    `FILE:KEY` picks an array or a column. With `single`, the file is one value, not samples.
    With `shared`, other arguments come from the same file. `note` is told what a table holds
    besides the samples.
    """
    file, key = _split(str(path))
    try:
        if not file.is_file():
            raise StablabError(f"no such file for {name}: {file}")
        if read := _binary_reader(file):
            return _widened(read(file, lambda keys: _choose(keys, key, name)))
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text")
        table = tables.read(file.read_bytes(), name, key, shared, lambda x: note(f"{file}: {x}"))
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


def _binary_reader(file: Path) -> Callable[[Path, _Chooser], Array] | None:
    """The reader for what the file starts with, whatever it is called. None for text."""
    with file.open("rb") as stream:
        start = stream.read(16)
    if start.startswith(b"\x93NUMPY"):
        return _npy
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _npz
    if start[4:9] == b"\0\0\0\0{":
        return _safetensors
    if start[:1] == b"\x80" or file.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):
        raise ValueError(f"it is a pickle. {_NO_PICKLES}")
    if file.suffix.lower() in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"it is not a {file.suffix.lower()} file")
    return None


def _npy(file: Path, choose: _Chooser) -> Array:
    with file.open("rb") as stream:
        return _load(stream)


def _npz(file: Path, choose: _Chooser) -> Array:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if any(name.endswith(".pkl") for name in names):
            raise ValueError(f"it is a PyTorch pickle. {_NO_PICKLES}")
        keys = [name.removesuffix(".npy") for name in names if name.endswith(".npy")]
        if not keys:
            raise ValueError("it is an archive without .npy arrays. Save a spreadsheet as CSV")
        with archive.open(f"{choose(keys)}.npy") as member:
            return _load(member)


def _load(stream: IO[bytes]) -> Array:
    """An array in NumPy's format. Its header is read first, so that a huge one is refused."""
    npy = np.lib.format
    first = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise ValueError(f"it holds pickled objects. {_NO_PICKLES}")
    is_bfloat16 = dtype == np.dtype("V2")  # NumPy saves it without its name
    if not (is_bfloat16 or dtype.kind in "biufc"):
        raise ValueError(f"it holds {dtype} values, not numbers of a known type")
    _check_size(shape)
    stream.seek(0)
    try:
        array = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError("it is cut short, or its header is damaged") from error
    return array.view(BFLOAT16.dtype) if is_bfloat16 else array


def _safetensors(file: Path, choose: _Chooser) -> Array:
    import ml_dtypes  # which also lets the library find bfloat16 by its name
    import safetensors

    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            header = tensors.get_slice(key := choose(tensors.keys()))
            _check_size(header.get_shape())
            if float8 := _FLOAT8.get(kind := header.get_dtype()):  # it gives these only as bytes
                raw = dict(safetensors.deserialize(file.read_bytes()))[key]["data"]
                return np.frombuffer(raw, getattr(ml_dtypes, float8)).reshape(header.get_shape())
            if not re.fullmatch(r"BOOL|[IU]\d+|B?F\d\d|C64", kind):
                raise ValueError(f"it holds {kind} values, not numbers of a known type")
            return tensors.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from error


def _check_size(shape: Collection[int]) -> None:
    if (count := math.prod(shape)) > MAX_NUMBERS:
        raise ValueError(f"it holds {count:,} numbers, over the limit of {MAX_NUMBERS:,}")


def _widened(array: Array) -> Array:
    if array.dtype == bool:
        return array
    if array.dtype.kind == "c":
        return np.array(array, np.complex128, order="C")
    whole = array.dtype.kind in "iu" and int(array.max(initial=0)) < 2**63
    with np.errstate(all="ignore"):
        return np.array(array, np.int64 if whole else np.float64, order="C")
