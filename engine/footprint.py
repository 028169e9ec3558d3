"""A checkpoint's cache groups and page needs on a device."""

from bisect import bisect_right
from dataclasses import replace

import torch

from ..loader.checkpoint import Checkpoint
from .devices.interface import Device
from .layout import BLOCK_TOKENS, CacheGroup, ModelLayout
from .models.architecture import Architecture

_MIN_BLOCKS_PER_PAGE = 8  # bounds the unused end of a page


def layer_block_bytes(a: Architecture) -> int:
    """One layer's share of a block."""
    return 2 * a.kv_heads * BLOCK_TOKENS * (-(-a.head_dim // 16) * 16) * getattr(torch, a.dtype).itemsize


def cache_groups(a: Architecture, page_bytes: int) -> tuple[CacheGroup, ...]:
    """Layers with the same window share blocks, in as few even groups as leave a page enough of them."""
    layer_bytes = layer_block_bytes(a)
    most_layers = max(page_bytes // _MIN_BLOCKS_PER_PAGE // layer_bytes, 1)
    groups = []
    for window in sorted(set(a.windows)):
        layers = tuple(index for index, own in enumerate(a.windows) if own == window)
        count = -(-len(layers) // most_layers)
        groups += (CacheGroup(layers[i::count], window, len(layers[i::count]) * layer_bytes) for i in range(count))
    return tuple(groups)


def model_layout(
    checkpoint: Checkpoint, a: Architecture, device: Device, max_rows: int, max_logit_rows: int
) -> ModelLayout:
    """The context shrinks to what one request can have beside the weights. Raises ValueError if that is nothing."""
    ends = [0] * a.layers
    layer = 0
    for name, entry in checkpoint.tensors.items():  # in execution order
        if name.startswith("layers."):
            layer = int(name.split(".")[1])
        if not entry.lookup:
            ends[layer] = max(ends[layer], ends[max(layer - 1, 0)], entry.offset + entry.nbytes)
    layout = ModelLayout(
        groups=cache_groups(a, device.page_bytes),
        weight_pages=checkpoint.chunks,
        layer_pages=tuple(-(-end // device.page_bytes) for end in ends),
        max_context=a.max_context,
        vocab_size=a.vocab_size,
        max_rows=max_rows,
        max_logit_rows=max_logit_rows,
        looks_up=checkpoint.tensors["embedding.weight"].lookup,
    )

    def pages_for(tokens: int) -> int:
        blocks = zip(layout.most_blocks(tokens), layout.groups, strict=True)
        return layout.weight_pages + sum(-(-count // (device.page_bytes // g.block_bytes)) for count, g in blocks)

    page_mib, pages = device.page_bytes / 2**20, len(device.pool) // device.page_bytes
    context = bisect_right(range(1, a.max_context + 1), pages, key=pages_for)
    if not context:
        raise ValueError(
            f"its weights and one request need {pages_for(1) * page_mib:.0f} MiB, but a worker has "
            f"{pages * page_mib:.0f} MiB beside its workspace. Raise --device-memory."
        )
    if not device.max_weight_pages:
        raise ValueError(f"a worker's share of the DRAM tier is under {page_mib:.0f} MiB. Raise --dram.")
    return replace(layout, max_context=context)
