"""The controller's decisions, in the order in which it makes them. The simulator runs this too."""

import itertools
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from .index import Index
from .placement import Option, place
from .prefetch import prefetch
from .reconcile import Action, rescale
from .state import Move

_DECISIONS_KEPT = 64


class Allocator:
    """Calls the pure functions, and writes their results into the index."""

    def __init__(self, index: Index, *, migrate: bool = True, forecast: bool = True) -> None:
        self.index = index
        self.decisions = deque[dict[str, Any]](maxlen=_DECISIONS_KEPT)
        self.unmet = 0
        self._migrate, self._forecast = migrate, forecast
        self._numbers = itertools.count()

    def place(self, checkpoint: str, tokens: int, avoid: Collection[str], now_s: float) -> tuple[int, Option] | None:
        """Choose a worker for a request. Returns the decision's number, and its best option."""
        if not (options := self.weigh(checkpoint, tokens, avoid)):
            return None
        best, number = options[0], next(self._numbers)
        for move in best.moves:
            self._start(move, now_s)
        self.index.expect(best.worker, checkpoint, 1, tokens)
        self._serve(checkpoint, best.worker)
        decision = {"number": number, "at": time.time(), "checkpoint": checkpoint, "tokens": tokens}
        self.decisions.append(decision | {"options": options, "took_s": None})
        return number, best

    def weigh(self, checkpoint: str, tokens: int, avoid: Collection[str]) -> list[Option]:
        """A request's options, best first."""
        return place(self.index, checkpoint, tokens, avoid, self._migrate)

    def took(self, number: int, seconds: float) -> None:
        """Record how long a placed request really waited for its first token."""
        for decision in self.decisions:
            if decision["number"] == number:
                decision["took_s"] = seconds

    def reconcile(self, now_s: float) -> list[Action]:
        """Settle each model's replicas and the moves between them. Returns what workers and nodes should do."""
        self.index.end_moves(now_s)
        scaling = rescale(self.index, now_s)
        self.unmet = scaling.unmet
        for checkpoint, workers in scaling.serving.items():
            self.index.models[checkpoint].serving = workers
        for move in scaling.moves:
            if self._migrate or move.reason == "drain":
                self._start(move, now_s)
        return scaling.actions + (prefetch(self.index, now_s) if self._forecast else [])

    def _start(self, move: Move, now_s: float) -> None:
        self.index.start_move(move, now_s)
        if move.sequences is None:
            model = self.index.models[move.checkpoint]
            model.serving = [worker for worker in model.serving if worker != move.source]
            self._serve(move.checkpoint, move.destination)

    def _serve(self, checkpoint: str, worker: str) -> None:
        model = self.index.models[checkpoint]
        model.serving = model.serving or [worker]
