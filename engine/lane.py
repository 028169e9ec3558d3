"""One model's requests, pages and block tables on a device."""

from array import array
from collections import Counter

from .blocks import BlockPool
from .layout import BLOCK_TOKENS, ModelLayout
from .sequence import Sequence


class Lane:
    """A lane is active while its weights must stay. An idle lane's pages are there for the taking."""

    def __init__(self, model: str, layout: ModelLayout, page_bytes: int) -> None:
        self.model = model
        self.layout = layout
        self.pools = [BlockPool(group.block_bytes, page_bytes) for group in layout.groups]
        self.waiting: list[Sequence] = []  # preempted ones, then the others as they came
        self.running: list[Sequence] = []  # as they started
        self.weight_pages: list[int] = []  # the pool pages that pay for its leading weight pages
        self.arrived = 0  # how many of those hold their weights
        self.reserved_pages = 0  # of KV, promised to the first waiting sequence
        self.mid_step = False  # a step has run only some layers, so no block may move
        self.arrivals = 0
        self.usual_output = 128.0  # a running mean of finished sequences' output tokens
        self.turns: dict[str, int] = {}  # per team, when a sequence of it last started
        self.served_s = 0.0
        self.last_used_s = 0.0
        self.blocked_since_s: float | None = None  # when the first waiting sequence first found no room
        self.loaded_for = 0  # sequences up to this order came before the last load ended

    @property
    def loading(self) -> bool:
        """Whether weights are on their way."""
        return self.arrived < len(self.weight_pages)

    @property
    def active(self) -> bool:
        """Whether the lane has a claim on its weights."""
        return bool(self.running or self.reserved_pages or self.loading or self.mid_step)

    @property
    def claimed_pages(self) -> int:
        """Pages that nobody can take without preempting a sequence."""
        if not self.active:
            return 0
        kv = sum(len(pool.pages) if self.mid_step else pool.pages_needed() for pool in self.pools)
        return self.layout.weight_pages + max(kv, self.reserved_pages)

    def take_turns(self) -> None:
        """Bring forward the first sequence of the team that runs the fewest, or has waited longest for a turn."""
        first = self.waiting[0]
        if len(self.turns) > 1 and not (first.started or self.reserved_pages or self.blocked_since_s):
            running = Counter(sequence.request.team for sequence in self.running)
            fairest = min(self.waiting, key=lambda s: (running[s.request.team], self.turns[s.request.team]))
            self.waiting.remove(fairest)
            self.waiting.insert(0, fairest)

    def is_in_the_way(self, index: int) -> bool:
        """Whether a running sequence has several steps of prompt left, and a short prompt is behind it."""
        sequence, rows = self.running[index], self.layout.max_rows
        if sequence.length - sequence.computed <= 2 * rows:
            return False
        return any(
            1 < other.length - other.computed <= rows or other.length == 1
            for other in self.running[index + 1 :] + self.waiting[:1]
        )

    def remaining_tokens(self) -> int:
        """The steps until all running sequences have probably ended. A long answer is likely to go on."""
        done = ((s.length - s.request.prompt_len, s.request.sampling.max_tokens) for s in self.running + self.waiting)
        return int(max((min(limit - out, max(out, self.usual_output)) for out, limit in done), default=0))

    def kv_pages_with(self, extra_blocks: list[int]) -> int:
        """The KV pages that the lane needs if each cache group holds so many more blocks."""
        return sum(pool.pages_needed(extra) for pool, extra in zip(self.pools, extra_blocks, strict=True))

    def blocks_to_prefill(self, sequence: Sequence) -> list[int]:
        """Per cache group, the most blocks that `sequence` adds on the way to its next token."""
        most = self.layout.most_blocks(sequence.length)
        held = (len(table) - first for table, first in zip(sequence.tables, sequence.first_held, strict=True))
        return [max(needed - count, 0) for needed, count in zip(most, held, strict=True)]

    def attach_prefix(self, sequence: Sequence) -> None:
        """Start `sequence` after the longest prefix for which every cache group has the blocks in its window."""
        scoring = sequence.unscored < sequence.request.prompt_len - 1
        limit = (sequence.unscored if scoring else sequence.length - 1) // BLOCK_TOKENS
        keys = sequence.block_keys(limit)
        groups = self.layout.groups
        hit = 0
        run_starts = [0] * len(groups)  # per group, the block after the last one that is missing
        for blocks in range(1, limit + 1):
            for index, pool in enumerate(self.pools):
                if pool.find(keys[blocks - 1]) is None:
                    run_starts[index] = blocks
            if all(start <= g.first_block(blocks * BLOCK_TOKENS) for start, g in zip(run_starts, groups, strict=True)):
                hit = blocks
            elif any(start and not group.window for start, group in zip(run_starts, groups, strict=True)):
                break
        sequence.computed = hit * BLOCK_TOKENS
        sequence.published = hit
        for index, pool in enumerate(self.pools):
            first = sequence.first_held[index] = groups[index].first_block(sequence.computed)
            sequence.tables[index] = array("i", [pool.find(key) or 0 for key in keys[:hit]])
            for block in sequence.tables[index][first:]:
                pool.hold(block)

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's full blocks to the prefix cache.

        A block counts as soon as its step is planned: the device runs steps in order, and each layer stores all
        rows before it attends, so even a sequence in the same step may share it.
        """
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK_TOKENS
        if full > sequence.published:
            keys = sequence.block_keys(full)
            for pool, table, first in zip(self.pools, sequence.tables, sequence.first_held, strict=True):
                for index in range(max(sequence.published, first), full):
                    pool.publish(table[index], keys[index])
            sequence.published = full

    def slide_windows(self, sequence: Sequence, now_s: float) -> None:
        """Release the blocks that no later query of `sequence` can see."""
        for index, group in enumerate(self.layout.groups):
            if group.window:
                first = group.first_block(sequence.computed)
                for block in sequence.tables[index][sequence.first_held[index] : first]:
                    self.pools[index].release(block, now_s)
                sequence.first_held[index] = first

    def release(self, sequence: Sequence, now_s: float) -> None:
        """Take all blocks from `sequence`. Its last ones are recycled first, since they are shared least."""
        self.publish(sequence)
        for index, pool in enumerate(self.pools):
            for block in reversed(sequence.tables[index][sequence.first_held[index] :]):
                pool.release(block, now_s)
            sequence.tables[index] = array("i")
            sequence.first_held[index] = 0
        sequence.computed = sequence.published = 0

    def rename_blocks(self, group: int, renamed: dict[int, int]) -> None:
        """Point block tables at the new places of blocks that moved."""
        for sequence in self.running:
            sequence.tables[group] = array("i", [renamed.get(block, block) for block in sequence.tables[group]])
