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
