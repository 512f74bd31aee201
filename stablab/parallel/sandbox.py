"""Keeping a process from changing files, starting programs or opening connections.

An audit hook stops what Python itself does, and says why. On Linux, Landlock also denies it to
compiled code and to child processes. This guards against accidents, and not against an attacker.
"""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

# For each audit event that changes files, the places of each path and of its folder's descriptor.
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir"], ((0, 1),)),
    **dict.fromkeys(["os.truncate", "os.setxattr", "os.removexattr", "sqlite3.connect"], ((0, 9),)),
    **dict.fromkeys(["os.mkdir", "os.chmod"], ((0, 2),)),
    **dict.fromkeys(["os.chown", "os.utime"], ((0, 3),)),
    **dict.fromkeys(["os.rename", "os.link"], ((0, 2), (1, 3))),
    "os.symlink": ((1, 2),),
    "shutil.rmtree": ((0, 1),),
}
_STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"}
_STARTS |= {"os.fork", "os.forkpty", "webbrowser.open"}
_CONNECTS = {f"socket.{x}" for x in ("connect", "bind", "sendto", "getaddrinfo", "gethostbyname")}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# These run a compiler, or ask the system about itself.
_MAY_START = ("torch._inductor", "torch.utils.cpp_extension", "triton", "numba", "ctypes.util")
_MAY_START += ("platform", "numpy.testing", "joblib", "threadpoolctl")  # type: ignore[assignment]
_CACHES = "TMPDIR XDG_CACHE_HOME MPLCONFIGDIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR"
_CACHES += " TRITON_CACHE_DIR NUMBA_CACHE_DIR CUDA_CACHE_PATH JAX_COMPILATION_CACHE_DIR"
# JAX compiles a `lax.scan` again at each eager call, in less time than it would cache by default.
_SETTINGS = {"PYTHONDONTWRITEBYTECODE": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.15"}
_DEVICES = ("null", "zero", "shm", "nvidia*", "dri", "kfd")

stopped: list[str] = []  # what was stopped outside an import, even if the code went on


class Stopped(BaseException):
    """The code was about to do harm. It passes through `except Exception`."""


def environment(scratch: Path) -> dict[str, str]:
    """Variables that lead temporary files and compilers' caches to the scratch folder."""
    return dict.fromkeys(_CACHES.split(), str(scratch)) | _SETTINGS


def confine(scratch: Path) -> None:
    """From now on, allow writes only in `scratch`. Call it before users' code or threads start."""
    allowed = [scratch.resolve(), *(x for name in _DEVICES for x in Path("/dev").glob(name))]
    if landlock_version():
        _landlock(allowed)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING and (path := _outside(allowed, args[0], None)):
                stop(f"it writes to {path}")
        elif event in _CHANGES:
            for place, folder in _CHANGES[event]:
                path = _outside(allowed, args[place], args[folder] if folder < len(args) else None)
                is_idle = args[0] == ":memory:" or (event == "os.mkdir" and os.path.isdir(args[0]))
                if path and not is_idle:
                    stop(f"it changes or deletes {path}")
        elif event in _STARTS and not any(x.startswith(_MAY_START) for x in _calling_modules()):
            stop("it starts a program")
        elif event in _CONNECTS:
            stop("it opens a connection")
        elif event in ("os.kill", "os.killpg") and args[0] != os.getpid() and args[1]:
            stop("it sends a signal to another process")
        elif event == "ctypes.dlsym" and args[1] in ("system", "popen"):
            stop("it starts a program")

    sys.addaudithook(hook)


def stop(reason: str) -> None:
    """Raise Stopped; but during an import PermissionError, which libraries expect of a cache."""
    if any(name.startswith("importlib.") for name in _calling_modules()):
        raise PermissionError(f"a scan stops this: {reason}")
    stopped.append(reason)
    raise Stopped(reason)


def _calling_modules() -> Iterator[str]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _outside(allowed: list[Path], given: Any, folder: int | None) -> str | None:
    """The path as it was given, if it leads outside the allowed ones."""
    if isinstance(given, int):
        given = f"/proc/self/fd/{given}"
        if not os.path.isfile(given):  # such as a pipe
            return None
    text = os.fsdecode(given)
    start = f"/proc/self/fd/{folder}" if folder is not None and folder >= 0 else ""
    real = Path(os.path.realpath(os.path.join(start, text)))
    is_output = text in ("/dev/stdout", "/dev/stderr")
    return None if is_output or any(map(real.is_relative_to, allowed)) else text


_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_AND_MAKE, _REFER, _TCP, _SOCKETS_AND_SIGNALS = 0x1FF0, 1 << 13, 0b11, 0b11


def _call(number: int, *args: Any) -> int:
    call = ctypes.CDLL(None, use_errno=True).syscall
    return int(call(*(ctypes.c_long(x) if isinstance(x, int) else x for x in (number, *args))))


def landlock_version() -> int:
    """The version of the kernel's Landlock, or 0 if it has none."""
    is_known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return max(_call(_CREATE_RULESET, 0, 0, 1), 0) if is_known else 0


def _landlock(allowed: list[Path]) -> None:
    version = landlock_version()
    on_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    rights = on_files | _REMOVE_AND_MAKE | _REFER * (version >= 2)
    handled = struct.pack(
        "QQQ", rights, _TCP * (version >= 4), _SOCKETS_AND_SIGNALS * (version >= 6)
    )
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    for path in allowed:
        with suppress(OSError):
            place = os.open(path, os.O_PATH)
            _call(
                _ADD_RULE,
                ruleset,
                1,
                struct.pack("=Qi", rights if path.is_dir() else on_files, place),
                0,
            )
            os.close(place)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if ruleset < 0 or _call(_RESTRICT_SELF, ruleset, 0) < 0:
        raise OSError(ctypes.get_errno(), "Landlock refused to confine the process")
    os.close(ruleset)
