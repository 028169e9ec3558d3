"""Continuous batching across models. It counts tokens, blocks and pages, and never sees a tensor."""

import itertools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from .admission import held_back
from .lane import Lane
from .layout import BLOCK_TOKENS, ModelLayout
from .pages import PagePool
from .plan import Plan, Span, Step, StepResult
from .request import Request, TokenEvent
from .sequence import Sequence


class Scheduler:
    """Plans one model's step at a time. A step may be planned while the one before it is not yet committed."""

    def __init__(self, pages: int, max_weight_pages: int, page_bytes: int, clock: Callable[[], float]) -> None:
        self.pool = PagePool(pages, max_weight_pages)
        self.lanes = self.pool.lanes
        self.paused: set[str] = set()  # models that start no new sequences
        self.preemptions = 0
        self._page_bytes = page_bytes
        self._clock = clock
        self._sequences: dict[int, Sequence] = {}
        self._orders = itertools.count(1)
        self._unfinished: Step | None = None  # at most one step waits for weights, as its activations need a place
        self._embedded = False  # whether that step has its embeddings
        self._turn_s = 0.0  # the served time of the lane that ran last

    def add_model(self, model: str, layout: ModelLayout) -> None:
        """Accept requests for a model. It takes no pages until one comes."""
        self.lanes[model] = Lane(model, layout, self._page_bytes)

    def add(self, request: Request) -> None:
        """Queue a request."""
        lane = self.lanes[request.model]
        sequence = self._sequences[request.id] = Sequence(request, next(self._orders), len(lane.pools))
        lane.waiting.append(sequence)
        lane.turns.setdefault(request.team, 0)
        lane.arrivals += not request.held

    def extend(self, request_id: int, tokens: list[int], go: bool) -> None:
        """Give a held request more tokens. With `go`, it has all of them, and draws the next."""
        if (sequence := self._sequences.get(request_id)) and sequence.held:
            sequence.tokens.extend(tokens)
            sequence.held = not go

    def warm(self, model: str, spare_only: bool) -> None:
        """Load a model ahead of its requests, unless that would hold up others or, with `spare_only`, evict any."""
        lane = self.lanes[model]
        starving = any(other.blocked_since_s for other in self.lanes.values())
        roomy = self.pool.has_spare_for(lane) if spare_only else self.pool.fits(lane, 1)
        if roomy and not (starving or lane.active or model in self.paused):
            lane.last_used_s = lane.last_used_s if spare_only else self._clock()
            self.pool.load_weights(lane)

    def abort(self, request_id: int) -> None:
        """Free a request's place and blocks, if it is still here."""
        if sequence := self._sequences.get(request_id):
            self._finish(sequence)

    def evict(self, model: str) -> None:
        """Free all pages of a lane that is not active."""
        self.pool.drop_kv(self.lanes[model])
        self.pool.drop_weights(self.lanes[model], 0)

    def weights_arrived(self, model: str, pages: int) -> None:
        """Note that a model's first `pages` weight pages are ready."""
        lane = self.lanes[model]
        lane.arrived = pages
        lane.loaded_for = next(self._orders)

    def embeddings_arrived(self, step: Step) -> None:
        """Let a step go on, if it is still waiting for these."""
        self._embedded |= step is self._unfinished

    def load_failed(self, model: str) -> None:
        """Give back the pages that a load did not fill."""
        self.pool.drop_weights(self.lanes[model], self.lanes[model].arrived)

    def abort_all(self, model: str) -> list[int]:
        """End a model's requests, even in mid-step, and return their ids."""
        lane = self.lanes[model]
        sequences = lane.running + lane.waiting
        for sequence in sequences:
            self._finish(sequence)
        if lane.mid_step:
            lane.mid_step, self._unfinished = False, None
        self.pool.drop_kv(lane)  # it may have published blocks whose later layers never ran
        return [sequence.request.id for sequence in sequences]

    def plan(self) -> Plan:
        """Start the loads that have room, and give a step to the model that has had the least device time."""
        now_s = self._clock()
        busy = [lane for lane in self.lanes.values() if lane.waiting or lane.active]
        held = held_back(busy, self.pool, now_s) | self.paused
        starting = (lane for lane in busy if lane.waiting and not lane.running and not lane.reserved_pages)
        for lane in sorted(starting, key=lambda lane: lane.waiting[0].order):
            if lane.model not in held:
                self._activate(lane, now_s)
        for lane in busy:
            lane.served_s = max(lane.served_s, self._turn_s)  # idle time earns no credit
        for lane in sorted(busy, key=attrgetter("served_s")):
            if lane.active and (step := self._step(lane, lane.model not in held, now_s)):
                self._turn_s, lane.last_used_s = lane.served_s, now_s
                return Plan(self.pool.collect_moves(), step)
        return Plan(self.pool.collect_moves(), None)

    def commit(self, step: Step, result: StepResult, elapsed_s: float) -> list[TokenEvent]:
        """Record a step's tokens, and charge its time to its model."""
        if lane := self.lanes.get(step.model):
            lane.served_s += elapsed_s
        events: list[TokenEvent] = []
        row = 0
        for sequence, start, rows, scored, draws, _ in step.spans if step.last else ():
            first_row, row = row, row + len(scored) + draws
            if sequence.done:
                continue
            events += (_event(sequence, at + 1, result, first_row + index) for index, at in enumerate(scored))
            if draws:
                event = _event(sequence, start + rows, result, row - 1)
                finish = sequence.accept(event.token)
                events.append(event._replace(finish=finish) if finish else event)
            elif start + rows == sequence.length and (sequence.held or not sequence.request.sampling.max_tokens):
                finish = None if sequence.held else "length"
                events.append(TokenEvent(sequence.request.id, start + rows, -1, finish, sequence.cached))
            else:
                continue
            if events[-1].finish:
                lane = self.lanes[step.model]
                lane.usual_output += (sequence.length - sequence.request.prompt_len - lane.usual_output) / 16
                self._finish(sequence)
        return events

    def _activate(self, lane: Lane, now_s: float) -> None:
        """Reserve all weights and the first sequence's KV together, so that a load is never wasted."""
        kv_pages = lane.kv_pages_with(lane.blocks_to_prefill(lane.waiting[0]))
        if self.pool.fits(lane, kv_pages):
            lane.reserved_pages, lane.blocked_since_s = kv_pages, None
            self.pool.load_weights(lane)
        elif lane.blocked_since_s is None:
            lane.blocked_since_s = now_s

    def _step(self, lane: Lane, admitting: bool, now_s: float) -> Step | None:
        """The lane's next batch, or the next layers of its unfinished one, as far as its weights allow."""
        layers = len(lane.layout.layer_pages)
        ready = bisect_right(lane.layout.layer_pages, lane.arrived)
        fetching = lane.loading and lane.layout.looks_up
        if self._unfinished and lane.mid_step:
            if ready == self._unfinished.layers.stop or not self._embedded:
                return None
            step = replace(self._unfinished, layers=range(self._unfinished.layers.stop, ready), last=ready == layers)
        elif not ready or (self._unfinished and (ready < layers or fetching)):
            return None
        elif spans := self._batch(lane, admitting, now_s):
            ready = 0 if fetching else ready
            step = Step(lane.model, spans, range(ready), last=ready == layers, cold=lane.loading)
            self._embedded = self._embedded if step.last else not fetching
        else:
            return None
        if lane.mid_step or not step.last:
            lane.mid_step, self._unfinished = not step.last, None if step.last else step
        return step

    def _batch(self, lane: Lane, admitting: bool, now_s: float) -> list[Span]:
        """Give every running sequence at least a row, oldest first, then fill up with waiting ones."""
        spans: list[Span] = []
        rows, logit_rows = lane.layout.max_rows, lane.layout.max_logit_rows
        preemptions, longest = self.preemptions, lane.layout.max_context
        for index in itertools.count():
            if index == len(lane.running):
                roomy = rows and logit_rows and index < lane.layout.max_logit_rows and preemptions == self.preemptions
                if not (roomy and (admitting or lane.reserved_pages) and self._admit(lane, longest, now_s)):
                    break
            later = len(lane.running) - index - 1
            share = rows - later
            if lane.is_in_the_way(index):
                share = -(-share // 2)
            if span := self._span(lane, lane.running[index], share, logit_rows - later, now_s):
                spans.append(span)
                rows -= span.rows
                logit_rows -= len(span.scored) + span.draws
                if span.sequence.length - span.sequence.computed > 1:
                    longest = lane.layout.max_rows  # only short prompts pass it: a long one may be able to reuse it
            elif index >= len(lane.running):
                break
        spans.sort(key=lambda span: span.rows > 1)
        slot = 0
        for span in spans:
            slot += len(span.scored) + span.draws
            if span.draws:
                span.sequence.slot = slot - 1
        return spans

    def _admit(self, lane: Lane, longest: int, now_s: float) -> bool:
        """Start the first waiting sequence, if it is no longer than `longest` and all of it has room."""
        if not lane.waiting or lane.waiting[0].unseen:
            return False
        lane.take_turns()
        sequence = lane.waiting[0]
        if sequence.length > longest:
            return False
        lane.attach_prefix(sequence)
        if not self.pool.fits(lane, lane.kv_pages_with(lane.blocks_to_prefill(sequence))):
            lane.release(sequence, now_s)
            if lane.blocked_since_s is None:
                lane.blocked_since_s = now_s
            return False
        lane.running.append(lane.waiting.pop(0))
        lane.reserved_pages, lane.blocked_since_s = 0, None
        if not sequence.started:
            sequence.started = lane.turns[sequence.request.team] = next(self._orders)
            sequence.cached = min(sequence.computed, sequence.request.prompt_len)
        return True

    def _span(self, lane: Lane, sequence: Sequence, rows: int, logit_rows: int, now_s: float) -> Span | None:
        """Schedule as much of a running sequence as the budgets allow."""
        start, length, wants_token = sequence.computed, sequence.length, sequence.wants_token
        if start == length or (sequence.unseen and not wants_token):
            return None
        end = min(length, start + rows)
        if sequence.unscored < sequence.request.prompt_len - 1:
            end = min(end, sequence.unscored + logit_rows)
        lane.slide_windows(sequence, now_s)
        if not self._grow(lane, sequence, end, now_s):
            return None
        scored = range(sequence.unscored, min(end, sequence.request.prompt_len - 1))
        draws = end == length and wants_token
        span = Span(sequence, start, end - start, scored, draws, sequence.slot if sequence.unseen else None)
        sequence.unscored += len(scored)
        sequence.computed = end
        sequence.unseen += draws
        lane.publish(sequence)
        return span

    def _grow(self, lane: Lane, sequence: Sequence, tokens: int, now_s: float) -> bool:
        """Give a sequence blocks for `tokens` positions, preempting younger ones of any model, or else itself."""
        count = -(-tokens // BLOCK_TOKENS) - len(sequence.tables[0])
        if count <= 0:
            return True
        while not self.pool.fits(lane, lane.kv_pages_with([count] * len(lane.pools))):
            candidates = (other for other in self.lanes.values() if other.running and not other.mid_step)
            victims = max(candidates, key=lambda other: other.running[-1].started)
            victim = victims.running.pop()
            victims.release(victim, now_s)
            victims.waiting.insert(0, victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        for group in range(len(lane.pools)):
            blocks = self.pool.allocate(lane, group, count)
            sequence.tables[group].extend(blocks)
        return True

    def _finish(self, sequence: Sequence) -> None:
        lane = self.lanes[sequence.request.model]
        if sequence in lane.running:
            lane.running.remove(sequence)
        else:
            if sequence is lane.waiting[0]:
                lane.reserved_pages, lane.blocked_since_s = 0, None
            lane.waiting.remove(sequence)
        lane.release(sequence, self._clock())
        sequence.done = True
        del self._sequences[sequence.request.id]


def _event(sequence: Sequence, position: int, result: StepResult, row: int) -> TokenEvent:
    request, cached, top = sequence.request, sequence.cached, sequence.request.sampling.logprobs
    if top is None:
        return TokenEvent(request.id, position, result.tokens[row], None, cached)
    best = list(zip(result.top_tokens[row][:top], result.top_logprobs[row][:top], strict=True))
    return TokenEvent(request.id, position, result.tokens[row], None, cached, result.logprobs[row], best)
