"""Running a script or a module as `python` would, in a new interpreter that records its calls."""

import faulthandler
import json
import os
import runpy
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from stablab.commands.record.recorder import check_folder, recording
from stablab.errors import StablabError

_START = "from stablab.commands.record.program import main; main()"


def start(
    words: Sequence[str], is_module: bool, folder: Path, only: Sequence[str], timeout: Any = None
) -> NoReturn:
    """Replace this process, so that signals and the exit code are the program's own."""
    if not is_module and not Path(words[0]).exists():
        raise StablabError(f"no such script: {words[0]}. To run a module, write -m {words[0]}")
    check_folder(folder)
    settings = json.dumps([is_module, str(folder), list(only), timeout])
    os.execv(sys.executable, [sys.executable, "-P", "-c", _START, settings, *words])


def _stop_after(seconds: float, folder: str) -> None:
    """Each call is written at once, so ending the process loses none."""

    def stop() -> None:
        message = (
            f"error: it was stopped at the timeout of {seconds:g} s. Its calls are in {folder}"
        )
        os.write(2, f"{message}\n".encode(errors="replace"))
        os._exit(2)

    timer = threading.Timer(seconds, stop)
    timer.daemon = True
    timer.start()
    faulthandler.dump_traceback_later(seconds + 2, exit=True)  # if C code never lets the timer run


def main() -> None:
    (is_module, folder, only, timeout), sys.argv[:] = json.loads(sys.argv[1]), sys.argv[2:]
    home = Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent
    sys.path.insert(0, str(home))
    process, recorder = os.getpid(), None
    if timeout:
        _stop_after(timeout, folder)
    try:
        with recording(Path(folder), only, home) as recorder:
            if is_module:
                runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        step = error.__traceback__
        while step and step.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            step = step.tb_next
        sys.excepthook(type(error), error.with_traceback(step), step)
        sys.exit(1)
    finally:
        if recorder and os.getpid() == process:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                os.write(2, "".join(f"{x}\n" for x in recorder.summary()).encode(errors="replace"))
