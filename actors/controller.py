"""The actor that keeps the registry, places cold requests and tells gateways where models are."""

import asyncio
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from ..control.config import MeshConfig, ModelSpec
from ..control.placement import place
from ..control.state import MeshError, ModelRoute, Routes, unknown_model
from ..control.store import SqliteStore
from .fleet import Fleet
from .logs import configure_logs
from .pool import POOL_NAME, cause_of
from .registry import Registry
from .status import mesh_status
from .waiting import Changes, spawn


class Controller:
    """An async actor that wakes on events. Warm requests never reach it."""

    async def __init__(self, config: MeshConfig) -> None:
        configure_logs()
        self._changes, self._route_changes = Changes(), Changes()
        self._fleet = Fleet(await asyncio.to_thread(ray.get_actor, POOL_NAME), self._changes)
        self._registry = Registry(SqliteStore(config.home / "state.db"), self._fleet, self._changes, config.dtype)
        self._routes = Routes(False, {}, {}, {})
        self._stopping = asyncio.Event()
        spawn(self._registry.start(config.models))
        spawn(self._reconcile())

    async def routes(self, version: int | None) -> tuple[int, Routes]:
        """The routing table, once it differs from `version`."""
        self._publish()
        return await self._route_changes.after(version), self._routes

    async def files(self, checkpoint: str) -> dict[str, bytes]:
        """A checkpoint's tokenizer and template."""
        return await next(iter(self._fleet.members.loaders.values())).files.remote(checkpoint)

    async def place(self, checkpoint: str) -> str | None:
        """The worker for a request whose model is warm nowhere."""
        if worker := place(checkpoint, self._fleet.workers.values()):
            state = self._fleet.workers[worker]  # until it reports, others follow this request and see its load
            own = state.replicas[checkpoint]
            state.replicas = {**state.replicas, checkpoint: own._replace(loading=True, waiting=own.waiting + 1)}
        return worker

    async def add_model(self, spec: ModelSpec) -> None:
        """Register a model, or register it anew. Returns when it can be served."""
        await self._registry.add(spec)

    async def refresh_model(self, name: str) -> None:
        """Start converting a model whose source has changed."""
        if (model := self._registry.models.get(name)) and not model.preparing:
            model.preparing = True
            spawn(self._registry.add(model.spec, keep_failure=True))

    async def remove_model(self, name: str) -> None:
        """Unregister a model."""
        await self._registry.remove(name)

    async def evict(self, name: str, to: Literal["dram", "ssd", "remote"]) -> None:
        """Free the tiers above `to`, once the model's running requests have finished."""
        if not (model := self._registry.models.get(name)):
            raise unknown_model(name)
        if not model.checkpoint:
            raise MeshError(409, f"The model {name!r} has no checkpoint yet. See `embermesh status`.")
        checkpoint, fleet = model.checkpoint.id, self._fleet
        try:
            await asyncio.gather(*(fleet.handle(worker).evict.remote(checkpoint, False) for worker in fleet.workers))
            for loader in fleet.members.loaders.values():
                await (loader.preload.remote(checkpoint) if to == "dram" else loader.evict.remote(checkpoint, to))
        except RayError as error:
            raise MeshError(503, f"Cannot evict {name!r}: {cause_of(error)}") from None
        await asyncio.gather(*map(fleet.refresh, fleet.workers))

    async def status(self) -> dict[str, Any]:
        """The body of /admin/status."""
        return await mesh_status(self._fleet, self._registry)

    async def stop(self) -> None:
        """Ask the launcher to end the mesh."""
        self._stopping.set()

    async def stopped(self) -> None:
        """Return when `stop` has been called."""
        await self._stopping.wait()

    async def _reconcile(self) -> None:
        version = None
        while True:
            version = await self._changes.after(version)
            self._fleet.converge(self._registry.desired)
            self._publish()

    def _publish(self) -> None:
        workers, models, unavailable = self._fleet.workers, {}, {}
        for name, model in self._registry.models.items():
            if not (checkpoint := model.checkpoint):
                unavailable[name] = (
                    "It is still being prepared." if model.preparing else model.error or "It is starting."
                )
                continue
            replicas = {w.id: replica for w in workers.values() if (replica := w.replicas.get(checkpoint.id))}
            before = self._routes.models.get(name)
            architecture = checkpoint.meta["architecture"]
            context = min(
                (r.context for r in replicas.values()),
                default=before.context if before else architecture["max_context"],
            )
            warm = tuple(worker for worker, replica in replicas.items() if replica.loading or replica.resident == 1)
            models[name] = ModelRoute(
                checkpoint.id, model.created, context, architecture["vocab_size"], tuple(replicas), warm
            )
        started = self._routes.started or (self._registry.started and not self._fleet.members.starting)
        routes = Routes(started, {worker.id: worker.address for worker in workers.values()}, models, unavailable)
        if routes != self._routes:
            self._routes = routes
            self._route_changes.note()
