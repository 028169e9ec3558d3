"""The registered models, and the work of adding and removing one."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import structlog
from ray.exceptions import RayError, RayTaskError

from ..control.config import DTypeSetting, ModelSpec
from ..control.reconcile import Action
from ..control.state import MeshError, unknown_model
from ..control.store import Store
from ..loader.checkpoint import Checkpoint
from .fleet import Fleet
from .loader import variant_of
from .pool import cause_of
from .waiting import Changes, spawn

log = structlog.get_logger()

MODELS, REGISTRATIONS = "models", "registrations"


@dataclass
class Model:
    """A name. While it is registered anew, the checkpoint that it had goes on serving."""

    spec: ModelSpec
    created: int
    stored: dict[str, Any] | None = None  # its record, if a registration of it has ever succeeded
    checkpoint: Checkpoint | None = None
    candidate: Checkpoint | None = None
    preparing: bool = False
    error: str | None = None


class Registry:
    """A registration is stored before it begins, so that a restart finishes it."""

    def __init__(self, store: Store, fleet: Fleet, changes: Changes, dtype: DTypeSetting) -> None:
        self.started = False
        self._store, self._fleet, self._changes = store, fleet, changes
        self._dtype: DTypeSetting = dtype
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.models = {
            name: Model(ModelSpec(**record["spec"]), record["created"], record)
            for name, record in store.read(MODELS).items()
        }

    @property
    def desired(self) -> dict[str, Checkpoint]:
        """The checkpoints that workers should be ready for."""
        return {c.id: c for model in self.models.values() for c in (model.checkpoint, model.candidate) if c}

    async def start(self, configured: list[ModelSpec]) -> None:
        """Bring back the stored models, finish interrupted registrations, and add the configured models."""
        specs = {name: model.spec for name, model in self.models.items()}
        specs |= {name: ModelSpec(**spec) for name, spec in self._store.read(REGISTRATIONS).items()}
        specs |= {spec.name: spec for spec in configured}
        await asyncio.gather(*(self.add(spec, keep_failure=True) for spec in specs.values()), return_exceptions=True)
        self.started = True
        self._changes.note()

    async def add(self, spec: ModelSpec, keep_failure: bool = False) -> None:
        """Convert a model if its source has changed, and ready the workers for it. Raises MeshError."""
        async with self._locks[spec.name]:
            self._store.write({(REGISTRATIONS, spec.name): spec.model_dump()})
            model = self.models.setdefault(spec.name, Model(spec, int(time.time())))
            model.preparing = True
            self._changes.note()
            try:
                await self._prepare(model, spec)
            except MeshError as error:
                log.error("cannot register a model", model=spec.name, error=error.message)
                model.error = error.message if keep_failure or not model.checkpoint else None
                if not (model.stored or keep_failure):
                    del self.models[spec.name]
                self._store.write({(REGISTRATIONS, spec.name): None})
                raise
            finally:
                model.preparing, model.candidate = False, None
                self._changes.note()

    async def remove(self, name: str) -> None:
        """Unlist a model at once. Its running requests finish, and then its checkpoint is deleted."""
        async with self._locks[name]:
            if name not in self.models:
                del self._locks[name]
                raise unknown_model(name)
            self._store.write({(MODELS, name): None})
            if stored := self.models.pop(name).stored:
                spawn(self._discard(stored["checkpoint"]))
            log.info("removed a model", model=name)
            self._changes.note()

    async def _prepare(self, model: Model, spec: ModelSpec) -> None:
        fleet, old = self._fleet, model.stored
        await self._changes.until(lambda: fleet.members.loaders)
        dtype, loader = spec.dtype or self._dtype, next(iter(fleet.members.loaders.values()))
        variant = variant_of(dtype, fleet.members.gpu)
        known = old["checkpoint"] if old and (old["spec"]["source"], old["variant"]) == (spec.source, variant) else None
        try:
            checkpoint = model.candidate = await loader.prepare.remote(spec.name, spec.source, dtype, known)
        except RayError as error:
            raise MeshError(
                400 if isinstance(error, RayTaskError) else 503, cause_of(error), "bad_model", "source"
            ) from None
        self._changes.note()

        def refusals() -> list[str]:
            return [r for w in fleet.workers if (r := fleet.refusals.get(Action("install", w, checkpoint.id)))]

        def answered() -> bool:
            ready = sum(checkpoint.id in worker.replicas for worker in fleet.workers.values())
            return 0 < len(fleet.workers) == ready + len(refusals())

        await self._changes.until(answered)
        if len(refusals()) == len(fleet.workers):
            raise MeshError(400, f"Cannot serve {spec.source}: {refusals()[0]}", "bad_model", "source")
        record = {"spec": spec.model_dump(), "created": model.created, "variant": variant, "checkpoint": checkpoint.id}
        self._store.write({(MODELS, spec.name): record, (REGISTRATIONS, spec.name): None})
        model.spec, model.stored, model.checkpoint, model.error = spec, record, checkpoint, None
        log.info("registered a model", model=spec.name, revision=checkpoint.revision, size_bytes=checkpoint.size_bytes)
        loader.preload.remote(checkpoint.id)
        if old and old["checkpoint"] != checkpoint.id:
            spawn(self._discard(old["checkpoint"]))

    async def _discard(self, checkpoint: str) -> None:
        """Delete a checkpoint once no worker has it, unless another name turns out to use it."""

        def wanted() -> bool:
            return any(model.stored and model.stored["checkpoint"] == checkpoint for model in self.models.values())

        def unused() -> bool:
            installed = any(checkpoint in worker.replicas for worker in self._fleet.workers.values())
            return not installed and not any(model.preparing for model in self.models.values())

        await self._changes.until(lambda: wanted() or unused())
        if not wanted():
            await asyncio.gather(*(loader.forget.remote(checkpoint) for loader in self._fleet.members.loaders.values()))
