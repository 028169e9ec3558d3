"""The actor that owns one device."""

import asyncio
import gc
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import ray

from ..loader.checkpoint import Checkpoint
from ..loader.client import LoaderClient
from .journal import Fence
from .loader import LoaderSettings
from .logs import configure_logs
from .waiting import Changes

if TYPE_CHECKING:
    from ..engine.devices.interface import Device
    from ..engine.engine import Engine

T = TypeVar("T")

_REPORT_PERIOD_S = 0.25
_IDLE_REPORT_PERIODS = 8


class WorkerSettings(NamedTuple):
    """What a worker is given."""

    loader: LoaderSettings
    memory_bytes: int | None  # None, on a GPU, is most of it
    weight_bytes: int  # on a CPU, its share of the DRAM pool
    threads: int
    step_tokens: int | None


class Worker:
    """An async actor. Requests and tokens bypass it, on the engine's own socket."""

    def __init__(self, settings: WorkerSettings) -> None:
        configure_logs()
        sys.setswitchinterval(0.001)  # how long a step can wait for another thread to let go of the interpreter
        self._settings = settings
        self._changes = Changes()
        self._fence = Fence()
        self._installing = asyncio.Lock()

    async def start(self) -> tuple[int, tuple[str, int]]:
        """Take the device and compile its kernels. Returns the process id and the engine's address."""
        from ..engine.server import EngineServer  # not at the top, where every process that holds a handle would pay

        loop, loader = asyncio.get_running_loop(), self._settings.loader
        self._device = await asyncio.to_thread(self._open_device)
        host = ray.util.get_node_ip_address()
        self._server = EngineServer(
            self._device, host, loader.secret, lambda: loop.call_soon_threadsafe(self._changes.note)
        )
        gc.freeze()  # or a full collection of the imports would now and then stall a step
        return os.getpid(), self._server.address

    async def install(self, epoch: int, checkpoint: Checkpoint) -> None:
        """Get ready to load a checkpoint. Raises ValueError if it cannot fit."""
        from ..engine.runner import Runner

        self._fence.check(epoch)
        async with self._installing:
            if checkpoint.id not in (await self.status())["models"]:
                step_tokens = self._settings.step_tokens
                runner = await asyncio.to_thread(Runner, checkpoint, self._device, self._loader, step_tokens)
                await self._call(lambda engine: engine.add_model(runner))

    async def warm(self, epoch: int, checkpoint: str, spare_only: bool) -> None:
        """Start loading a checkpoint ahead of its requests, if it has room."""
        self._fence.check(epoch)
        await self._call(lambda engine: engine.scheduler.warm(checkpoint, spare_only))

    async def keep(self, epoch: int, checkpoints: set[str]) -> None:
        """Evict these last."""
        self._fence.check(epoch)
        await self._call(lambda engine: setattr(engine.scheduler.pool, "kept", checkpoints))

    async def evict(self, epoch: int, checkpoint: str, remove: bool) -> None:
        """Free a checkpoint's pages once its requests have finished, and with `remove`, forget it."""
        self._fence.check(epoch)
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        await self._call(lambda e: e.evict(checkpoint, lambda: loop.call_soon_threadsafe(done.set), remove=remove))
        await done.wait()

    async def status(self) -> dict[str, Any]:
        """The engine's status, between two steps."""
        return await self._call(lambda engine: engine.status() | {"at_s": time.monotonic()})

    async def report(self, epoch: int, version: int | None) -> tuple[int, dict[str, Any], dict[str, Any]]:
        """The status and new measurements, as soon as weights come or go, and otherwise more often when busy."""
        self._fence.check(epoch)
        frames = self._server.frames
        for _ in range(_IDLE_REPORT_PERIODS):
            if await self._changes.after(version, _REPORT_PERIOD_S) != version or self._server.frames != frames:
                break
        return self._changes.version, await self.status(), await self._call(lambda engine: engine.measures.take())

    async def heartbeat(self, after_s: float) -> float:
        """Answer after a while, if the process is still running, with how long its present step has taken."""
        await asyncio.sleep(after_s)
        return time.monotonic() - (self._server.step_began_s or time.monotonic())

    async def _call(self, function: "Callable[[Engine], T]") -> T:
        return await asyncio.wrap_future(self._server.call(function))

    def _open_device(self) -> "Device":
        settings = self._settings
        self._loader = LoaderClient(settings.loader.address, settings.loader.secret)
        if settings.loader.gpu:
            from ..engine.devices.cuda import CudaDevice

            return CudaDevice(_gpu_index(), settings.memory_bytes, self._loader)
        from ..engine.devices.cpu import CpuDevice

        return CpuDevice(settings.threads, settings.memory_bytes or 0, settings.weight_bytes, self._loader)


def _gpu_index() -> int:
    """The assigned GPU among the visible ones. Ray hides none from workers, since peer access needs them all."""
    assigned, visible = str(ray.get_gpu_ids()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(assigned) if visible else int(assigned)
