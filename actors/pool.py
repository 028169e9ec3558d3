"""The actor that starts, watches and replaces a pool's workers and their nodes' loaders, off the token path."""

import asyncio
import itertools
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import ray
import structlog
from ray.exceptions import RayError

from ..control.config import MeshConfig
from .journal import Fence
from .loader import WATCH, LoaderSettings, TierLoader
from .logs import configure_logs
from .supervision import cause_of, on_node, outlive
from .waiting import Changes, spawn
from .worker import Worker, WorkerSettings

log = structlog.get_logger()

POOL_NAME, CONTROLLER_NAME = "decode-pool", "controller"

_NODE_POLL_S = 1.0
_RETRY_S = 2.0
_CONTROLLER_START_S = 60.0
_RAM_SHARE = 0.45  # of what Ray found free, for the DRAM tier, and on CPUs again for all workers' pages


class Member(NamedTuple):
    """One process of a worker or a loader."""

    actor: Any
    node: str
    pid: int
    address: tuple[str, int] | None  # of a worker's engine


class Members(NamedTuple):
    """A pool's live actors. A loader has its node's name."""

    gpu: bool
    nodes: dict[str, str]  # Ray's id for each
    loaders: dict[str, Member]
    workers: dict[str, Member]
    starting: int  # that have not yet come up, or failed to
    errors: dict[str, str]  # why one could not start


@dataclass
class _Node:
    name: str
    host: str
    slot: int  # tells apart the folders of several nodes on one machine
    room: int  # for so many workers
    settings: WorkerSettings
    keepers: dict[str, asyncio.Task] = field(default_factory=dict)  # of its loader and its workers


class DecodePool:
    """An async actor that follows Ray's nodes as they join and leave. Its workers and loaders end with it.

    It also watches the controller, and keeps a copy of its state.
    """

    async def __init__(self, config: MeshConfig, secret: bytes) -> None:
        configure_logs()
        self._config, self._secret = config, secret
        self._changes, self._fence = Changes(), Fence()
        self._gpu = config.device == "cuda" or (config.device == "auto" and "GPU" in ray.cluster_resources())
        self._nodes: dict[str, _Node] = {}  # by Ray's id
        self._loaders: dict[str, Member] = {}
        self._workers: dict[str, Member] = {}
        self._starting: set[str] = set()
        self._errors: dict[str, str] = {}
        self._state: dict[str, Any] = {}
        self._node_numbers, self._worker_numbers = itertools.count(), itertools.count()
        self._update_nodes(ray.nodes())
        spawn(self._follow_nodes())
        spawn(self._watch_controller())

    async def members(self, version: int | None) -> tuple[int, Members]:
        """The members, once they differ from `version`."""
        version = await self._changes.after(version)
        nodes = {node.name: ray_node for ray_node, node in self._nodes.items()}
        return version, Members(self._gpu, nodes, self._loaders, self._workers, len(self._starting), self._errors)

    async def remember(self, epoch: int, state: dict[str, Any]) -> None:
        """Keep the controller's state, in case both it and its store are lost."""
        self._fence.check(epoch)
        self._state = state

    async def recall(self) -> tuple[int, dict[str, Any]]:
        """The last controller's epoch, or 0, and its state."""
        return self._fence.epoch, self._state

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(_NODE_POLL_S)
            with suppress(RayError):
                self._update_nodes(await asyncio.to_thread(ray.nodes))

    def _update_nodes(self, nodes: list[dict[str, Any]]) -> None:
        wanted, resource = self._config.pools.decode.workers, "GPU" if self._gpu else "CPU"
        usable = {node["NodeID"]: node for node in nodes if node["Alive"] and node["Resources"].get(resource, 0) >= 1}
        for ray_node in self._nodes.keys() - usable.keys():
            self._remove_node(self._nodes.pop(ray_node))
        for ray_node in [ray_node for ray_node in usable if ray_node not in self._nodes]:
            room = int(usable[ray_node]["Resources"]["GPU"]) if self._gpu else -(-(wanted or 1) // len(usable))
            self._nodes[ray_node] = self._describe(usable[ray_node], room)
        room = sum(node.room for node in self._nodes.values())
        if not self._config.address and room < (wanted or 1):
            self._errors[POOL_NAME] = (
                f"{wanted or 1} workers need a {resource} each, and Ray sees {room}. Change --workers or --device."
            )
            return

        def workers_on(ray_node: str) -> int:
            return max(len(self._nodes[ray_node].keepers) - 1, 0)

        for _ in range(min(wanted or room, room) - sum(map(workers_on, self._nodes))):
            self._add_worker(min((n for n in self._nodes if workers_on(n) < self._nodes[n].room), key=workers_on))

    def _describe(self, node: dict[str, Any], room: int) -> _Node:
        pool, tiers, resources, host = (
            self._config.pools.decode,
            self._config.tiers,
            node["Resources"],
            node["NodeManagerHostname"],
        )
        slot = min(
            {*range(len(self._nodes) + 1)} - {other.slot for other in self._nodes.values() if other.host == host}
        )
        share_bytes = int(resources["memory"] * _RAM_SHARE)
        root, address = self._config.home / "nodes" / str(slot), f"embermesh-{secrets.token_hex(8)}"
        loader = LoaderSettings(root, tiers.ssd, tiers.dram or share_bytes, address, self._secret, self._gpu)
        cpus = os.cpu_count() or 1  # a second thread on a core does not help a kernel that fills its vector units
        cores = min(int(resources.get("CPU", 1)), cpus) * (psutil.cpu_count(logical=False) or cpus) // cpus
        memory_bytes = tiers.device or (None if self._gpu else share_bytes // room)
        settings = WorkerSettings(
            loader, memory_bytes, loader.dram_bytes // room, max(cores // room, 1), pool.step_tokens
        )
        return _Node(f"node-{next(self._node_numbers)}", host, slot, room, settings)

    def _add_worker(self, ray_node: str) -> None:
        node, name = self._nodes[ray_node], f"decode-{next(self._worker_numbers)}"
        here: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": on_node(ray_node)}
        if not node.keepers:
            groups: dict[str, Any] = {"concurrency_groups": {WATCH: 4}}
            loader = ray.remote(**groups)(TierLoader).options(max_concurrency=32, **here)
            self._keep(self._loaders, node.name, ray_node, lambda: loader.remote(node.settings.loader))
        worker = ray.remote(Worker).options(num_gpus=int(self._gpu), **here)
        self._keep(self._workers, name, ray_node, lambda: worker.remote(node.settings))

    def _remove_node(self, node: _Node) -> None:
        log.warning("a node has left", node=node.name)
        for name, keeper in node.keepers.items():
            keeper.cancel()
            for known in (self._loaders, self._workers, self._errors):
                known.pop(name, None)
            self._starting.discard(name)
        self._changes.note()

    def _keep(self, members: dict[str, Member], name: str, ray_node: str, create: Callable[[], Any]) -> None:
        """Have a process run under this name for as long as its node is there."""

        async def keep() -> None:
            while True:
                actor = create()
                try:
                    started = await asyncio.wait_for(actor.start.remote(), self._config.pools.decode.step_timeout_s)
                    members[name] = Member(actor, self._nodes[ray_node].name, *started)
                    self._errors.pop(name, None)
                except (RayError, TimeoutError) as error:
                    late = "It did not come up within step_timeout_s. Another job may hold its device."
                    self._errors[name] = late if isinstance(error, TimeoutError) else cause_of(error)
                    log.error("cannot start", name=name, error=self._errors[name])
                self._starting.discard(name)
                self._changes.note()
                if member := members.get(name):
                    fate = await outlive(actor, member.pid, ray_node, self._config.pools.decode)
                    log.warning("replacing", name=name, pid=members.pop(name).pid, reason=fate)
                    self._changes.note()
                ray.kill(actor)
                await asyncio.sleep(0 if member else _RETRY_S)

        self._starting.add(name)
        self._nodes[ray_node].keepers[name] = spawn(keep())

    async def _watch_controller(self) -> None:
        """Ray restarts a controller that has died, but would leave one that hangs."""
        while True:
            with suppress(ValueError, RayError):  # it is not up yet
                controller: Any = await asyncio.to_thread(ray.get_actor, CONTROLLER_NAME)
                try:
                    pid, ray_node = await asyncio.wait_for(controller.whereabouts.remote(), _CONTROLLER_START_S)
                    fate = await outlive(controller, pid, ray_node, self._config.pools.decode)
                    log.warning("replacing", name=CONTROLLER_NAME, pid=pid, reason=fate)
                except TimeoutError:
                    ray.kill(controller, no_restart=False)
            await asyncio.sleep(_NODE_POLL_S)
