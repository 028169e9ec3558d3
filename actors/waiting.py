"""Waiting for change instead of polling for it, and tasks that outlive their caller."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog

log = structlog.get_logger()

_tasks: set[asyncio.Task] = set()


class Changes:
    """A version that others can wait on. It starts at random, so one from before a restart never matches."""

    def __init__(self) -> None:
        self.version = secrets.randbits(60)
        self._event = asyncio.Event()

    def note(self) -> None:
        """Wake all waiters."""
        self.version += 1
        self._event.set()
        self._event = asyncio.Event()

    async def after(self, version: int | None, timeout_s: float | None = None) -> int:
        """The present version, once it differs from `version` or the time is up."""
        if version == self.version:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._event.wait()
        return self.version

    async def until(self, condition: Callable[[], object]) -> None:
        """Return once `condition` holds."""
        while not condition():
            await self._event.wait()


def spawn(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task:
    """Run in the background, and log a failure."""
    task = asyncio.get_running_loop().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)
