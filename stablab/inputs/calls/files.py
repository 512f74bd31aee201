"""A folder of recorded calls. Each is one safetensors file, with its description as JSON inside."""

import glob
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from stablab.errors import StablabError
from stablab.formats import Array
from stablab.imports import module_of
from stablab.inputs.calls.values import Decoder, Value
from stablab.storage import as_json, write_atomically

FORMAT = 1
MAX_BYTES = 2**26
_KEY, _SUFFIX = "stablab", ".safetensors"


class Description(Struct, kw_only=True, omit_defaults=True):
    """One call. Parameters that were left at their defaults are not among its `arguments`."""

    calls_format: int
    function: str  # such as "pkg.layers:RMSNorm.forward"
    file: str  # from the folder in which it was recorded
    arguments: dict[str, Value]
    largest: float = 0.0  # the largest finite size among its arguments
    instance: Value = None  # a method's `self`
    constructor: str | None = None  # the arguments that made it, if they are literals
    autocast: bool = False


class _Version(Struct):
    calls_format: int


@dataclass(frozen=True)
class Call:
    description: Description
    decoder: Decoder


def name_of(file: str, qualified_name: str) -> str:
    """The name under which a function's calls are kept, however its file was loaded."""
    return f"{module_of(Path(file))[1]}:{qualified_name}"


def path_of(folder: Path, description: Description, slot: str) -> Path:
    """A digest tells apart files of one name, and names that differ only in case."""
    digest = hashlib.sha256(f"{description.file}{description.function}".encode(errors="replace"))
    return folder / f"{_stem(description.function)}.{digest.hexdigest()[:6]}-{slot}{_SUFFIX}"


def paths_of(folder: Path, function: str) -> list[Path]:
    pattern = f"{glob.escape(_stem(function))}.{'[0-9a-f]' * 6}-*{_SUFFIX}"
    return sorted(folder.glob(pattern))


def _stem(function: str) -> str:
    return re.sub(r"[^\w.]", ".", function).encode()[-200:].decode(errors="ignore")


def write(path: Path, description: Description, arrays: Mapping[str, Array]) -> int:
    """Returns the number of bytes written."""
    from safetensors.numpy import save

    content = save(dict(arrays), {_KEY: as_json(description).decode()})
    write_atomically(path, content, durable=False)
    return len(content)


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise StablabError(f"no such folder of calls: {folder}. `stablab record` writes one")
    if not any(folder.glob(f"*{_SUFFIX}")):
        raise StablabError(f"{folder} holds no recorded calls. `stablab record` writes them")


def read(folder: Path, file: str, qualified_name: str) -> list[Call]:
    """A function's calls, the most extreme first."""
    check_folder(folder)
    name = name_of(file, qualified_name)
    calls = [x for x in map(read_file, paths_of(folder, name)) if x.description.function == name]
    # Two folders may have a module of one name. If neither is this one, the code has been moved.
    own = [x for x in calls if Path(file).resolve().as_posix().endswith(f"/{x.description.file}")]
    return sorted(own or calls, key=lambda call: -call.description.largest)


def descriptions(folder: Path) -> list[Description]:
    """One call of each function."""
    firsts = {path.name.rsplit("-", 2)[0]: path for path in sorted(folder.glob(f"*{_SUFFIX}"))}
    return [read_file(path).description for path in firsts.values()]


def read_file(path: Path) -> Call:
    from safetensors import SafetensorError, safe_open

    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        with safe_open(path, "numpy") as stored:
            text = (stored.metadata() or {}).get(_KEY, "{}")
            if (version := msgspec.json.decode(text, type=_Version).calls_format) > FORMAT:
                raise StablabError(
                    f"{path} is from a newer stablab: its calls_format is {version}, and this "
                    f"release reads up to {FORMAT}. Upgrade stablab"
                )
            arrays = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        return Call(msgspec.json.decode(text, type=Description), Decoder(arrays))
    except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
        raise StablabError(f"{path} is not a recorded call: {error}") from error
