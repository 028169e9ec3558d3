"""Serves many models on one device."""

import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import structlog

from ..loader.errors import LoaderError, SourceChanged
from .devices.interface import Device
from .measures import Measures
from .plan import PageMoves, Step, StepResult
from .request import Failure, Request, TokenEvent
from .runner import Runner
from .scheduler import Scheduler

log = structlog.get_logger()


class _Flight(NamedTuple):
    step: Step
    result: Callable[[], StepResult]


class _Eviction(NamedTuple):
    model: str
    remove: bool
    done: Callable[[], object]


class Engine:
    """All methods belong to one thread. Loads run on others, which call `wake` when `step` has news to read."""

    def __init__(self, device: Device, wake: Callable[[], object]) -> None:
        pages = len(device.pool) // device.page_bytes
        self.scheduler = Scheduler(pages, device.max_weight_pages, device.page_bytes, time.monotonic)
        self.runners: dict[str, Runner] = {}
        self.busy = False  # whether `step` should be called again without waiting for news
        self.changes = 0  # counts the times that weights began or ceased to be on the device
        self.measures = Measures()
        self._device = device
        self._wake = wake
        self._news: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._failures: list[Failure] = []
        self._evictions: list[_Eviction] = []
        self._flight: _Flight | None = None
        self._flight_since_s = 0.0

    def add_model(self, runner: Runner) -> None:
        """Serve a model under its checkpoint's id."""
        self.runners[runner.checkpoint.id] = runner
        self.scheduler.add_model(runner.checkpoint.id, runner.layout)

    def evict(self, model: str, done: Callable[[], object], *, remove: bool = False) -> None:
        """Free a model's pages once its running requests end. Waiting ones go first only if it is to be removed."""
        self._evictions.append(_Eviction(model, remove, done))

    def add(self, request: Request) -> None:
        """Queue a request. One that could harm others comes back from `step` as a failure."""
        if problem := self._problem(request):
            self._failures.append(Failure(request.id, problem))
        else:
            self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """End a request silently."""
        self.scheduler.abort(request_id)

    def step(self) -> tuple[list[TokenEvent], list[Failure]]:
        """Queue the next batch behind the one on the device, then wait for that one and return its tokens."""
        previous, self._flight = self._flight, None
        if previous is None or previous.step.overlaps:
            self._read_news()
            plan = self.scheduler.plan()
            self._move(plan.moves)
            if plan.step:
                self._start(plan.step, idle=previous is None)
        events = self._commit(previous) if previous else []
        self._finish_evictions()
        failures, self._failures = self._failures, []
        self.busy = bool(previous or self._flight)
        return events, failures

    def status(self) -> dict[str, Any]:
        """Requests and pages, in all and per model."""
        return self.measures.status(self.scheduler, self._device.page_bytes)

    def _start(self, step: Step, idle: bool) -> None:
        if idle:
            self._flight_since_s = time.monotonic()
        if step.layers:
            self._flight = _Flight(step, self.runners[step.model].start(step))
        else:
            threading.Thread(
                target=self._fetch, args=(step, self.runners[step.model].look_up(step)), daemon=True
            ).start()
            self._wake()  # other models may have steps to run

    def _fetch(self, step: Step, fetch: Callable[[], None]) -> None:
        try:
            fetch()
            self._tell(self.scheduler.embeddings_arrived, step)
        except Exception as error:
            self._tell(self._fail, step.model, error)

    def _commit(self, flight: _Flight) -> list[TokenEvent]:
        result = flight.result()
        since_s, self._flight_since_s = self._flight_since_s, time.monotonic()
        self.measures.step_ended(flight.step, self._flight_since_s - since_s)
        return self.scheduler.commit(flight.step, result, self._flight_since_s - since_s)

    def _move(self, moves: PageMoves) -> None:
        if not moves:
            return
        self._device.move(moves.copies)
        self.changes += bool(moves.drops or moves.loads)
        for model, first in moves.drops.items():
            self.runners[model].weights.drop(first)
        for model, first, pages in moves.loads:
            runner = self.runners[model]
            missing_bytes = runner.checkpoint.size_bytes - first * self._device.page_bytes
            lane = self.scheduler.lanes[model]
            self.measures.load_began(model, missing_bytes, bool(lane.waiting or lane.running))
            threading.Thread(target=self._load, args=(runner, first, pages), daemon=True).start()

    def _load(self, runner: Runner, first: int, pages: list[int]) -> None:
        model = runner.checkpoint.id
        try:
            runner.weights.load(first, pages, lambda count: self._tell(self._arrived, model, count, time.time()))
        except Exception as error:
            log.error("load failed", checkpoint=model, exc_info=not isinstance(error, LoaderError), error=str(error))
            self._tell(self._load_failed, model, error)

    def _arrived(self, model: str, pages: int, at: float) -> None:
        self.scheduler.weights_arrived(model, pages)
        if not self.scheduler.lanes[model].loading:
            self.measures.load_ended(model, at)
            self.changes += 1

    def _load_failed(self, model: str, error: Exception) -> None:
        self._fail(model, error)
        self.scheduler.load_failed(model)

    def _fail(self, model: str, error: Exception) -> None:
        retry = isinstance(error, SourceChanged)
        if model in self.runners:
            self._failures += (Failure(request, str(error), retry) for request in self.scheduler.abort_all(model))

    def _tell(self, handler: Callable[..., object], *arguments: Any) -> None:
        self._news.put(partial(handler, *arguments))
        self._wake()

    def _read_news(self) -> None:
        while not self._news.empty():
            self._news.get()()

    def _finish_evictions(self) -> None:
        for eviction in list(self._evictions):
            model, remove, done = eviction
            if lane := self.scheduler.lanes.get(model):
                if lane.active or (remove and lane.waiting):
                    continue
                self.scheduler.evict(model)
                self._move(self.scheduler.pool.collect_moves())
                if remove:
                    del self.scheduler.lanes[model]
                    self.measures.forget(model)
                    self.runners.pop(model).weights.close()
            self._evictions.remove(eviction)
            self._tell(done)
        self.scheduler.paused = {eviction.model for eviction in self._evictions if not eviction.remove}

    def _problem(self, request: Request) -> str | None:
        if request.model not in self.runners:
            return "The model was removed."
        layout, sampling = self.runners[request.model].layout, request.sampling
        used = [*request.tokens, *sampling.stop_tokens, *(token for token, _ in sampling.logit_bias)]
        if not request.tokens or min(used) < 0 or max(used) >= layout.vocab_size:
            return f"The request needs at least one token, and only ids below {layout.vocab_size}."
        if request.prompt_len + sampling.max_tokens > layout.max_context:
            return f"The request exceeds this worker's context of {layout.max_context} tokens."
        return None
