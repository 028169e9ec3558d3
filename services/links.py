"""A gateway's sockets to the workers, and its choice among them."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..comms.frames import FrameStream
from ..control.state import MeshError
from ..engine.request import Failure, Request, TokenEvent
from .directory import Directory, ServedModel

Address = tuple[str, int]

_PLACEMENT_TIMEOUT_S = 0.5  # after which the gateway chooses alone, as the worker can load without the controller
_CONNECT_TIMEOUT_S = 2.0
_SHUN_S = 1.0  # how long a worker whose socket broke is passed over, while the controller still lists it
_WORKER_WAIT_S = 120.0


class Receiver(Protocol):
    """Whoever waits for an attempt's tokens."""

    def receive(self, event: TokenEvent) -> None: ...

    def fail(self, failure: Failure) -> None: ...

    def lose(self) -> None:
        """The worker is gone."""
        ...


class Link:
    """The socket to one worker, and the attempts that run there."""

    def __init__(self, secret: bytes) -> None:
        self.attempts: dict[int, Receiver] = {}
        self.closed_at_s: float | None = None
        self.stream = FrameStream(secret, self._read, self._close, accepted=False)
        self._ids = itertools.count(secrets.randbits(62))  # other gateways' attempts meet these in the engine

    def submit(self, attempts: Sequence[tuple[Request, Receiver]]) -> list[int]:
        """Send requests in one frame, and return the ids that they were given."""
        requests = [request._replace(id=next(self._ids)) for request, _ in attempts]
        self.attempts.update((request.id, receiver) for request, (_, receiver) in zip(requests, attempts, strict=True))
        self.stream.send(("add", requests))
        return [request.id for request in requests]

    def abort(self, attempt: int) -> None:
        """End an attempt, if it is still running. None of its tokens is delivered afterwards."""
        if self.attempts.pop(attempt, None):
            self.stream.send(("abort", [attempt]))

    def _read(self, _: FrameStream, frame: Any) -> None:
        for event in map(TokenEvent._make, frame[0]):
            if receiver := (self.attempts.pop if event.finish else self.attempts.get)(event.request, None):
                receiver.receive(event)
        for failure in map(Failure._make, frame[1]):
            if receiver := self.attempts.pop(failure.request, None):
                receiver.fail(failure)

    def _close(self, _: FrameStream) -> None:
        self.closed_at_s = time.monotonic()
        lost, self.attempts = self.attempts, {}
        for receiver in lost.values():
            receiver.lose()


class Links:
    """Connects to workers as they are needed, and hangs up on those that the controller no longer lists."""

    def __init__(self, directory: Directory, secret: bytes) -> None:
        self.directory = directory
        self._secret = secret
        self._links: dict[Address, Link] = {}
        self._connecting = asyncio.Lock()
        directory.on_change = self._drop_unlisted

    async def choose(self, model: ServedModel) -> Link:
        """An open link to the worker for a new attempt. Waits for a worker, if there is none."""
        deadline_s = time.monotonic() + _WORKER_WAIT_S
        while time.monotonic() < deadline_s:
            version = self.directory.changes.version
            worker = await self._pick(model)
            if (address := self.directory.routes.workers.get(worker or "")) is None:
                await self.directory.changes.after(version, _SHUN_S)
            elif link := await self._connect(address):
                return link
        raise MeshError(503, f"No worker has been able to serve {model.name!r} for {_WORKER_WAIT_S:.0f} s.")

    async def _pick(self, model: ServedModel) -> str | None:
        routes, checkpoint = self.directory.routes, model.route.checkpoint
        route = routes.models.get(model.name)
        if route is None or route.checkpoint != checkpoint:
            raise MeshError(503, f"The model {model.name!r} was removed or replaced. Send the request again.")
        able = [worker for worker in route.able if not self._shunned(routes.workers[worker])]
        warm = [worker for worker in route.warm if worker in able]
        if not warm and len(able) > 1:
            with suppress(MeshError, TimeoutError):
                placed = await asyncio.wait_for(self.directory.ask("place", checkpoint), _PLACEMENT_TIMEOUT_S)
                warm = [placed] if placed in able else []
        return min(warm or able, key=lambda worker: self._load(routes.workers[worker]), default=None)

    async def _connect(self, address: Address) -> Link | None:
        async with self._connecting:
            link = self._links.get(address)
            if link is None or (link.closed_at_s and not self._shunned(address)):
                link = Link(self._secret)
                try:
                    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                        await asyncio.get_running_loop().create_connection(lambda: link.stream, *address)
                except OSError:
                    link.closed_at_s = time.monotonic()
                self._links[address] = link
                self._drop_unlisted()
            return None if link.closed_at_s or address not in self._links else link

    def _load(self, address: Address) -> int:
        return len(self._links[address].attempts) if address in self._links else 0

    def _shunned(self, address: Address) -> bool:
        closed_at_s = self._links[address].closed_at_s if address in self._links else None
        return closed_at_s is not None and time.monotonic() - closed_at_s < _SHUN_S

    def _drop_unlisted(self) -> None:
        for address in self._links.keys() - set(self.directory.routes.workers.values()):
            if not (link := self._links.pop(address)).closed_at_s:
                link.stream.close()
