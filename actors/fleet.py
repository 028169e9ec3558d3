"""The controller's view of the live workers and loaders, and the actions that it takes on them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import structlog
from ray.exceptions import RayError, RayTaskError

from ..control.reconcile import Action, reconcile
from ..control.state import Replica, WorkerState
from ..loader.checkpoint import Checkpoint
from .pool import Members, cause_of
from .waiting import Changes, spawn

log = structlog.get_logger()

_RETRY_S = 0.2


class Fleet:
    """Follows a pool and its workers' reports, and notes every change."""

    def __init__(self, pool: Any, changes: Changes) -> None:
        self.members = Members(False, {}, {}, starting=1, errors={})
        self.workers: dict[str, WorkerState] = {}
        self.reports: dict[str, dict[str, Any]] = {}
        self.refusals: dict[Action, str] = {}  # installs that failed for a reason that trying again will not cure
        self._changes = changes
        self._acting: set[Action] = set()
        spawn(self._follow_pool(pool))

    def handle(self, worker: str) -> Any:
        """A worker's actor."""
        return self.members.workers[worker][1]

    def converge(self, desired: Mapping[str, Checkpoint]) -> None:
        """Start whatever brings the workers closer to being ready for exactly these checkpoints."""
        actions = set(reconcile(desired, self.workers.values()))
        self.refusals = {action: reason for action, reason in self.refusals.items() if action in actions}
        for action in actions - self._acting - self.refusals.keys():
            self._acting.add(action)
            spawn(self._act(action, self.handle(action.worker), desired.get(action.checkpoint)))

    async def refresh(self, worker: str) -> None:
        """Bring a worker's state up to date, if it is still there."""
        if state := self.workers.get(worker):
            with suppress(RayError):
                self._record(state, await self.handle(worker).status.remote())

    async def _act(self, action: Action, handle: Any, checkpoint: Checkpoint | None) -> None:
        try:
            await (handle.install.remote(checkpoint) if checkpoint else handle.evict.remote(action.checkpoint, True))
            await self.refresh(action.worker)
        except RayTaskError as error:
            self.refusals[action] = cause_of(error)
        except RayError:  # the worker has died, and the pool will say so
            await asyncio.sleep(_RETRY_S)
        finally:
            self._acting.discard(action)
            self._changes.note()

    async def _follow_pool(self, pool: Any) -> None:
        version, following = None, dict[tuple[str, int], asyncio.Task]()
        while True:
            try:
                version, self.members = await pool.members.remote(version)
            except RayError:
                await asyncio.sleep(_RETRY_S)
                continue
            live = {state.address: (state, handle) for state, handle in self.members.workers.values()}
            for address in following.keys() - live.keys():
                following.pop(address).cancel()
            self.workers = {name: state for name, state in self.workers.items() if state.address in live}
            for address in live.keys() - following.keys():
                following[address] = spawn(self._follow_worker(*live[address]))
            self._changes.note()

    async def _follow_worker(self, state: WorkerState, handle: Any) -> None:
        version = None
        while True:
            try:
                version, report = await handle.report.remote(version)
            except RayError:
                await asyncio.sleep(_RETRY_S)
                continue
            self.workers[state.id] = state
            self._record(state, report)

    def _record(self, state: WorkerState, report: dict[str, Any]) -> None:
        if self.workers.get(state.id) is state:
            models = report["models"].items()
            state.replicas = {name: Replica(*(model[key] for key in Replica._fields)) for name, model in models}
            self.reports[state.id] = report
            self._changes.note()
