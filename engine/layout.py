"""A model's needs in pages and blocks: all that the scheduler knows about it."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
BLOCK_UNIT_BYTES = 256


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table. A block holds BLOCK_TOKENS positions of all of them."""

    layers: tuple[int, ...]
    window: int  # 0 is the whole context
    block_bytes: int

    def first_block(self, position: int) -> int:
        """The first block that a query at `position` sees."""
        return max(position - self.window + 1, 0) // BLOCK_TOKENS if self.window else 0


@dataclass(frozen=True)
class ModelLayout:
    """A model as one device holds it."""

    groups: tuple[CacheGroup, ...]
    weight_pages: int
    layer_pages: tuple[int, ...]  # how many leading weight pages must have arrived for each layer to run
    max_context: int
    vocab_size: int
    max_rows: int  # in one step
    max_logit_rows: int  # rows of one step that get logits
    looks_up: bool = False  # until all weights have arrived, a step first fetches its rows of the embedding table

    def most_blocks(self, tokens: int) -> list[int]:
        """Per cache group, the most blocks that a sequence of this length holds at once."""
        whole = -(-tokens // BLOCK_TOKENS)
        return [min(whole, (g.window + self.max_rows) // BLOCK_TOKENS + 2) if g.window else whole for g in self.groups]
