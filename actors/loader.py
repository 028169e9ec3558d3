"""The actor that owns a node's SSD cache and DRAM pool."""

import os
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..control.config import DTypeSetting
from ..loader.checkpoint import Checkpoint
from ..loader.recipe import Layout, Recipe, SourceTensor
from .logs import configure_logs

RECIPE_VERSION = 1  # raise it when the same source should give another checkpoint


class LoaderSettings(NamedTuple):
    """The same for every process that serves as a node's loader."""

    root: Path
    ssd_bytes: int | None  # None is half of the disk
    dram_bytes: int
    address: str
    secret: bytes
    gpu: bool


def variant_of(dtype: DTypeSetting, gpu: bool) -> str:
    """Names all that decides a checkpoint's bytes, apart from its source."""
    return f"{RECIPE_VERSION}-{dtype}-{_layout(gpu)}"


def _layout(gpu: bool) -> Layout:
    return "rows" if gpu else "panels"


class TierLoader:
    """A threaded actor: a long conversion holds up no other call."""

    def __init__(self, settings: LoaderSettings) -> None:
        from ..loader.node import NodeLoader  # not at the top, where every process that holds a handle would pay

        configure_logs()
        settings.root.mkdir(parents=True, exist_ok=True)
        self._gpu = settings.gpu
        self._progress: dict[str, dict[str, Any]] = {}
        self._node = NodeLoader(
            settings.root,
            ssd_bytes=settings.ssd_bytes or shutil.disk_usage(settings.root).total // 2,
            dram_bytes=settings.dram_bytes,
            address=settings.address,
            secret=settings.secret,
            packed_dram=settings.gpu,
        )

    def prepare(self, name: str, source: str, dtype: DTypeSetting, known: str | None) -> Checkpoint:
        """The checkpoint of the source as it is now, converted if need be. `status` shows progress under `name`."""

        def plan(folder: Path, tensors: Mapping[str, SourceTensor]) -> Recipe:
            from ..engine.models.recipe import ModelPlanner  # seconds that a start with nothing to convert saves

            return ModelPlanner(None if dtype == "auto" else dtype, _layout(self._gpu))(folder, tensors)

        def report(stage: str, done_bytes: int, total_bytes: int) -> None:
            self._progress[name] = {"stage": stage, "done_bytes": done_bytes, "total_bytes": total_bytes}

        try:
            return self._node.prepare(source, variant_of(dtype, self._gpu), plan, known=known, progress=report)
        finally:
            self._progress.pop(name, None)

    def files(self, checkpoint: str) -> dict[str, bytes]:
        """The checkpoint's tokenizer and template."""
        return self._node.files(checkpoint)

    def preload(self, checkpoint: str) -> None:
        """Bring a checkpoint into DRAM, as far as nothing more valuable has to go."""
        self._node.preload(checkpoint)

    def evict(self, checkpoint: str, to: Literal["ssd", "remote"]) -> None:
        """Free the tiers above `to`."""
        self._node.evict(checkpoint, to)

    def forget(self, checkpoint: str) -> None:
        """Remove a checkpoint from every tier."""
        self._node.forget(checkpoint)

    def kill(self, pid: int) -> None:
        """End a hung worker on this node, which Ray would go on asking politely."""
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def status(self) -> dict[str, Any]:
        """The tiers, the checkpoints in them, and conversions under way."""
        return {"pid": os.getpid(), "progress": dict(self._progress), **self._node.status()}
