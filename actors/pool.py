"""The actor that starts, watches and replaces a pool's workers, off the token path."""

import asyncio
import os
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import ray
import structlog
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..control.config import MeshConfig
from ..control.state import WorkerState
from .loader import LoaderSettings, TierLoader
from .logs import configure_logs
from .waiting import Changes, spawn
from .worker import Worker, WorkerSettings

log = structlog.get_logger()

POOL_NAME = "decode-pool"

_HEARTBEAT_S = 1.0
_RETRY_S = 2.0
_RAM_SHARE = 0.45  # of what Ray found free, for the DRAM tier, and on CPUs again for all workers' pages


class Members(NamedTuple):
    """A pool's live actors."""

    gpu: bool
    loaders: dict[str, Any]  # by node
    workers: dict[str, tuple[WorkerState, Any]]
    starting: int  # workers that have not yet come up, or failed to
    errors: dict[str, str]  # why a worker could not start


class DecodePool:
    """An async actor. Its workers and their nodes' loaders end with it."""

    async def __init__(self, config: MeshConfig, secret: bytes) -> None:
        configure_logs()
        self._config, self._secret = config, secret
        self._changes = Changes()
        self._gpu = config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources())
        self._loaders: dict[str, Any] = {}
        self._workers: dict[str, tuple[WorkerState, Any]] = {}
        self._starting: set[str] = set()
        self._errors: dict[str, str] = {}
        self._add_node("node-0", ray.nodes()[0])

    async def members(self, version: int | None) -> tuple[int, Members]:
        """The members, once they differ from `version`."""
        version = await self._changes.after(version)
        return version, Members(self._gpu, self._loaders, self._workers, len(self._starting), self._errors)

    def _add_node(self, name: str, node: dict[str, Any]) -> None:
        pool, tiers, resources = self._config.pools.decode, self._config.tiers, node["Resources"]
        gpus = int(resources.get("GPU", 0))
        count = pool.workers or (gpus if self._gpu else 1)
        if self._gpu and not 0 < count <= gpus:
            self._errors[name] = (
                f"{max(count, 1)} workers need as many GPUs, and Ray sees {gpus}. Lower --workers, or use --device cpu."
            )
            return
        share_bytes = int(resources["memory"] * _RAM_SHARE)
        root, address = self._config.home / "checkpoints" / name, f"embermesh-{secrets.token_hex(8)}"
        loader = LoaderSettings(root, tiers.ssd, tiers.dram or share_bytes, address, self._secret, self._gpu)
        cores = int(resources.get("CPU", 1)) * (psutil.cpu_count(logical=False) or 1) // (os.cpu_count() or 1)
        memory_bytes = tiers.device or (None if self._gpu else share_bytes // count)
        settings = WorkerSettings(
            loader, memory_bytes, loader.dram_bytes // count, max(cores // count, 1), pool.step_tokens
        )
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._loaders[name] = (
            ray.remote(TierLoader)
            .options(num_cpus=0, scheduling_strategy=here, max_concurrency=64, max_restarts=-1, max_task_retries=2)
            .remote(loader)
        )
        for index in range(count):
            self._starting.add(f"decode-{index}")
            spawn(self._keep_worker(f"decode-{index}", name, settings, here))

    async def _keep_worker(self, name: str, node: str, settings: WorkerSettings, here: Any) -> None:
        while True:
            worker: Any = (
                ray.remote(Worker)
                .options(num_cpus=0, num_gpus=int(self._gpu), scheduling_strategy=here)
                .remote(settings)
            )
            try:
                _, (pid, address) = await asyncio.gather(self._loaders[node].status.remote(), worker.start.remote())
            except RayError as error:
                self._errors[name] = cause_of(error)
                log.error("a worker could not start", worker=name, error=self._errors[name])
                self._settle(name)
                await asyncio.sleep(_RETRY_S)
            else:
                self._errors.pop(name, None)
                self._workers[name] = WorkerState(name, node, pid, address), worker
                self._settle(name)
                hung = await self._watch(worker)
                log.warning("replacing a worker", worker=name, pid=pid, reason="hung" if hung else "died")
                del self._workers[name]
                self._changes.note()
                if hung:
                    self._loaders[node].kill.remote(pid)
            ray.kill(worker)

    async def _watch(self, worker: Any) -> bool:
        """Wait until a worker has died, or has stopped answering. True means the latter."""
        with suppress(RayError):
            try:
                while True:
                    beat = asyncio.ensure_future(worker.heartbeat.remote(_HEARTBEAT_S))
                    await asyncio.wait([beat], timeout=self._config.pools.decode.hang_timeout_s)
                    await asyncio.wait_for(
                        beat, _HEARTBEAT_S
                    )  # a second chance, if it was this process that stood still
            except TimeoutError:
                return True
        return False

    def _settle(self, name: str) -> None:
        self._starting.discard(name)
        self._changes.note()


def cause_of(error: BaseException) -> str:
    """What an actor raised, without Ray's traceback around it."""
    return str(error.cause) if isinstance(error, RayTaskError) else str(error).strip().splitlines()[-1]
