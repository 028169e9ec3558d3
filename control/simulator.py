"""A mesh on a virtual clock. It runs the controller's own decisions, and models only what workers and loaders do."""

import heapq
import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from .allocator import Allocator
from .estimates import Estimates
from .index import Copy, Index, ModelState, NodeState, Replica, WorkerState
from .placement import Option
from .reconcile import Action
from .state import Move

_TICK_S = 0.25
_PATIENCE_S = 1.0  # as in the engine: after this, a model that waits for room holds back the others
_TURN_S = 0.05  # decode steps are run this many seconds at a time


class Costs(NamedTuple):
    """Measured on a real mesh. All models are alike."""

    size_bytes: int
    step_s: float
    token_s: float
    pair_s: float
    decode_s: float
    dram_bytes_per_s: float
    ssd_bytes_per_s: float
    remote_bytes_per_s: float
    step_tokens: int = 256
    overhead_s: float = 0.004  # of the gateway


class Shape(NamedTuple):
    """Each node has one worker. Capacities count whole models."""

    nodes: int
    device_models: int
    dram_models: int
    ssd_models: int
    requests_per_replica: int = 8


class Arrival(NamedTuple):
    """One request of a trace."""

    at_s: float
    model: str
    prompt_tokens: int
    output_tokens: int


@dataclass(eq=False)
class Job:
    """A request's progress. `startup_s` is its wait for a worker that has its model."""

    arrival: Arrival
    computed: int = 0
    produced: int = 0
    startup_s: float | None = None
    first_token_s: float | None = None
    shadow_of: "tuple[Job, _Node] | None" = None  # the job that it takes over once its KV is rebuilt

    @property
    def backlog(self) -> int:
        """Tokens to compute before it decodes."""
        return max(self.arrival.prompt_tokens + max(self.produced - 1, 0) - self.computed, 0)


@dataclass
class _Lane:
    running: list[Job] = field(default_factory=list)
    waiting: list[Job] = field(default_factory=list)
    loading: bool = False
    served_s: float = 0.0

    @property
    def active(self) -> bool:
        return bool(self.running or self.loading)


@dataclass
class _Node:
    name: str
    lanes: dict[str, _Lane] = field(default_factory=dict)
    device: OrderedDict[str, None] = field(default_factory=OrderedDict)  # each tier: least recently used first
    dram: OrderedDict[str, None] = field(default_factory=OrderedDict)
    ssd: OrderedDict[str, None] = field(default_factory=OrderedDict)
    computing: bool = False
    turn_s: float = 0.0
    tiers_free_s: float = 0.0


class RandomAllocator(Allocator):
    """The baseline: a model without a replica goes to any worker."""

    def __init__(self, index: Index, seed: int = 0) -> None:
        super().__init__(index, migrate=False, forecast=False)
        self._random = random.Random(seed)

    def weigh(self, checkpoint: str, tokens: int, avoid: Collection[str]) -> list[Option]:
        return [Option("load", self._random.choice(list(self.index.workers)), 0, 0, 0)]


class Simulator:
    """Each model starts on one node's SSD, as after its registration."""

    def __init__(self, costs: Costs, shape: Shape, models: list[str], policy: Callable[[Index], Allocator]) -> None:
        self.now_s = 0.0
        self.migrations = 0
        self._costs, self._shape = costs, shape
        self._index = index = Index(Estimates(gpu=False))
        self._allocator = policy(index)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._made: set[tuple[Move, float]] = set()
        self._nodes = {f"n{number}": _Node(f"n{number}") for number in range(shape.nodes)}
        size, contexts = costs.size_bytes, dict.fromkeys(models, 0)
        for model, node in zip(models, itertools.cycle(self._nodes.values())):
            index.add_model(model, ModelState(size, shape.requests_per_replica))
            _admit(node.ssd, model, shape.ssd_models)
            _admit(node.dram, model, shape.dram_models)
        for node in self._nodes.values():
            index.nodes[node.name] = NodeState(shape.dram_models * size, shape.ssd_models * size)
            index.add_worker(
                WorkerState(node.name, node.name, shape.device_models * size + 1, shape.device_models * size, contexts)
            )
            self._report(node)

    def run(self, trace: Iterable[Arrival]) -> list[Job]:
        """Play a trace to its end."""
        jobs = [Job(arrival) for arrival in trace]
        for job in jobs:
            self._at(job.arrival.at_s + self._costs.overhead_s, self._arrive, job)
        tick_s = 0.0
        while self._events:
            self.now_s, _, event = heapq.heappop(self._events)
            event()
            if self.now_s >= tick_s and any(job.first_token_s is None for job in reversed(jobs)):
                tick_s = self.now_s + _TICK_S
                self._reconcile()
        return jobs

    def _at(self, when_s: float, event: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (when_s, next(self._order), partial(event, *arguments)))

    def _arrive(self, job: Job) -> None:
        model, workers = job.arrival.model, self._index.workers
        replicas = self._index.models[model].serving
        warm = [name for name in replicas if model in self._nodes[name].device]
        if not warm and (placed := self._allocator.place(model, job.arrival.prompt_tokens, (), self.now_s)):
            warm = [placed[1].worker]
        node = self._nodes[min(warm, key=lambda name: workers[name].requests)]
        node.lanes.setdefault(model, _Lane()).waiting.append(job)
        self._advance(node)
        self._index.note_demand(model, 1, self.now_s)
        self._make_moves()

    def _reconcile(self) -> None:
        for action in self._allocator.reconcile(self.now_s):
            self._perform(action)
        self._make_moves()

    def _perform(self, action: Action) -> None:
        node, model = self._nodes[action.target], action.checkpoint
        if action.kind in ("warm", "spare") and model not in node.device and self._has_room(node):
            self._load(node, model, node.lanes.setdefault(model, _Lane()))
            self._report(node)
        elif action.kind in ("preload", "fetch") and node.tiers_free_s <= self.now_s:
            self._transfer(node, model, to_dram=action.kind == "preload")
            self._report(node)

    def _make_moves(self) -> None:
        for move, _ in sorted((made := set(self._index.moves.values())) - self._made, key=lambda item: item[0][:3]):
            source, destination = (
                self._nodes[move.source].lanes.get(move.checkpoint, _Lane()),
                self._nodes[move.destination],
            )
            for job in (source.waiting + source.running)[: move.sequences]:
                if not job.shadow_of:
                    shadow = (
                        Job(job.arrival, produced=job.produced, shadow_of=(job, self._nodes[move.source]))
                        if job.produced
                        else job
                    )
                    if shadow is job:
                        (source.waiting if job in source.waiting else source.running).remove(job)
                        job.computed = 0
                    destination.lanes.setdefault(move.checkpoint, _Lane()).waiting.append(shadow)
            self._advance(destination)
            self._advance(self._nodes[move.source])
        self._made = made

    def _has_room(self, node: _Node) -> bool:
        return sum(lane.active for lane in node.lanes.values()) < self._shape.device_models

    def _transfer(self, node: _Node, model: str, to_dram: bool) -> float:
        """Bring a model up a node's tiers, behind its other transfers. Returns when that ends."""
        costs, size = self._costs, self._index.load_size(self._index.workers[node.name], model)
        rate = (
            costs.dram_bytes_per_s
            if model in node.dram
            else costs.ssd_bytes_per_s
            if model in node.ssd
            else costs.remote_bytes_per_s
        )
        node.tiers_free_s = max(node.tiers_free_s, self.now_s) + costs.size_bytes / rate
        if any(size):
            self._index.estimates.learn_load(node.name, size, costs.size_bytes / rate)
        _admit(node.ssd, model, self._shape.ssd_models, node.dram)
        if to_dram:
            _admit(node.dram, model, self._shape.dram_models, node.device)
        return node.tiers_free_s

    def _load(self, node: _Node, model: str, lane: _Lane) -> None:
        def loaded() -> None:
            lane.loading = False
            self._start(lane)
            self._advance(node)

        lane.loading = True
        _admit(node.device, model, self._shape.device_models, [m for m, other in node.lanes.items() if other.active])
        self._at(self._transfer(node, model, to_dram=True), loaded)

    def _start(self, lane: _Lane) -> None:
        for job in lane.waiting:
            job.startup_s = self.now_s - job.arrival.at_s if job.startup_s is None else job.startup_s
        lane.running, lane.waiting = lane.running + lane.waiting, []

    def _advance(self, node: _Node) -> None:
        """Start what has room, oldest first, then give the device to the model that has had it least."""
        starving = False
        for model, lane in sorted(
            ((m, x) for m, x in node.lanes.items() if x.waiting), key=lambda item: item[1].waiting[0].arrival
        ):
            if starving or lane.loading:
                continue
            if not (lane.active or self._has_room(node)):
                starving = self.now_s - lane.waiting[0].arrival.at_s > _PATIENCE_S
            elif model in node.device:
                self._start(lane)
            else:
                self._load(node, model, lane)
        if not node.computing and (ready := [model for model, lane in node.lanes.items() if lane.running]):
            self._compute(node, min(ready, key=lambda model: node.lanes[model].served_s))
        self._report(node)

    def _compute(self, node: _Node, model: str) -> None:
        costs, lane, estimates = self._costs, node.lanes[model], self._index.estimates
        decoding, room, chunks = [job for job in lane.running if not job.backlog], costs.step_tokens, {}
        for job in lane.running:
            if count := min(job.backlog, room):
                chunks[job], room = count, room - count
        rows = len(decoding) + sum(chunks.values())
        pairs = sum(job.computed for job in decoding) + sum(
            n * (2 * job.computed + n) // 2 for job, n in chunks.items()
        )
        seconds, steps = max(costs.step_s + costs.token_s * rows + costs.pair_s * pairs, costs.decode_s), 1
        if chunks:
            estimates.learn_prefill(model, costs.size_bytes, rows, pairs, seconds)
        else:
            estimates.learn_decode(model, costs.size_bytes, seconds)
            steps = max(min(int(_TURN_S / seconds), *(job.arrival.output_tokens - job.produced for job in decoding)), 1)
        node.computing, node.turn_s = True, max(lane.served_s, node.turn_s)
        lane.served_s = node.turn_s + steps * seconds
        node.device.move_to_end(model)
        self._at(self.now_s + steps * seconds, self._computed, node, lane, chunks | dict.fromkeys(decoding, steps))

    def _computed(self, node: _Node, lane: _Lane, progress: dict[Job, int]) -> None:
        for job in [job for job in lane.running if job in progress]:
            prefilling, job.computed = job.backlog, job.computed + progress[job]
            if job.backlog:
                continue
            if job.shadow_of:
                lane.running.remove(job)
                original, source = job.shadow_of
                if original in (running := source.lanes.get(job.arrival.model, _Lane()).running):
                    running.remove(original)
                    lane.running.append(original)
                    self.migrations += 1
                    self._at(self.now_s, self._advance, source)
                continue
            job.produced += 1 if prefilling else progress[job]
            job.first_token_s = job.first_token_s or self.now_s - job.arrival.at_s
            if job.produced >= job.arrival.output_tokens:
                lane.running.remove(job)
        node.computing = False
        self._advance(node)

    def _report(self, node: _Node) -> None:
        def replica(model: str, lane: _Lane) -> Replica:
            jobs = lane.running + lane.waiting
            return Replica(
                resident=float(model in node.device and not lane.loading),
                loading=lane.loading,
                running=len(lane.running),
                waiting=len(lane.waiting),
                claimed_bytes=self._costs.size_bytes * lane.active,
                tokens=sum(job.arrival.prompt_tokens + job.produced for job in jobs),
                backlog_tokens=sum(job.backlog for job in jobs),
                remaining_tokens=max((job.arrival.output_tokens - job.produced for job in jobs), default=0),
            )

        node.lanes = {
            model: lane for model, lane in node.lanes.items() if model in node.device or lane.waiting or lane.active
        }
        self._index.set_replicas(node.name, {model: replica(model, lane) for model, lane in node.lanes.items()})
        self._index.workers[node.name].free_bytes = (
            self._shape.device_models - len(node.device)
        ) * self._costs.size_bytes + 1
        copies = {model: Copy(float(model in node.dram), model in node.ssd) for model in (*node.ssd, *node.dram)}
        if copies != self._index.nodes[node.name].copies:
            self._index.set_copies(node.name, copies)


def _admit(tier: OrderedDict[str, None], model: str, capacity: int, pinned: Collection[str] = ()) -> None:
    tier[model] = None
    tier.move_to_end(model)
    if len(tier) > capacity:
        del tier[min((other for other in tier if other != model), key=lambda other: other in pinned)]
