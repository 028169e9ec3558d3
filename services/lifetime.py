"""Makes sure that no process outlives the command that started it, however that ends."""

import ctypes
import os
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_contained(main: Callable[[Path], int], grace_s: float = 0.0) -> int:
    """Run `main` in a child with a scratch folder, and return its exit status, or 0 after a signal to end.

    Parent and child watch each other. Each adopts orphans, so whichever is left can find and kill
    every descendant. The child has its own session, where a kill of the parent's group does not reach it.
    With `grace_s`, `main` first gets a KeyboardInterrupt and that long to end what is not among its descendants.
    """
    scratch = Path(tempfile.mkdtemp(prefix="embermesh-", dir="/tmp"))  # a short path, as Unix sockets go in it
    parent_alive, held_by_parent = os.pipe()
    _adopt_orphans()
    if not (child := os.fork()):
        os.close(held_by_parent)
        _run_child(main, scratch, parent_alive, grace_s)
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup means what it says
            signal.signal(number, signal.default_int_handler)
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status if status >= 0 else 128 - status
    except KeyboardInterrupt:
        return 0
    finally:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if grace_s:
            os.close(held_by_parent)
            with suppress(psutil.Error):
                psutil.Process(child).wait(grace_s)
        _clean_up(scratch)


def _run_child(main: Callable[[Path], int], scratch: Path, parent_alive: int, grace_s: float) -> NoReturn:
    def follow_parent() -> None:
        select.select([parent_alive], [], [])
        if grace_s:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(grace_s)
        _clean_up(scratch)
        os._exit(1)

    status = 1
    try:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _adopt_orphans()
        threading.Thread(target=follow_parent, daemon=True).start()
        status = main(scratch)
    except KeyboardInterrupt:
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _clean_up(scratch)
        sys.stdout.flush()
        os._exit(status)  # Ray's exit handlers take seconds, and have nothing left to end


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _clean_up(scratch: Path) -> None:
    """All state is written so as to survive a crash, so nothing needs a gentler end."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
    shutil.rmtree(scratch, ignore_errors=True)
