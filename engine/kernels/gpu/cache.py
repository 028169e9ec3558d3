"""The order of keys and values in a block, and the kernel that puts them there.

A layer's share of a block is [2 * kv_heads, BLOCK_TOKENS, padded_dim]: all key heads, then all value heads.
"""

# pyright: reportInvalidTypeForm=false, reportArgumentType=false, reportOperatorIssue=false
# pyright: reportAttributeAccessIssue=false, reportOptionalMemberAccess=false, reportReturnType=false

import triton
import triton.language as tl

from ... import layout
from .launch import Kernel
from .rowwise import program_row

BLOCK_TOKENS = tl.constexpr(layout.BLOCK_TOKENS)
_UNIT_BYTES = tl.constexpr(layout.BLOCK_UNIT_BYTES)


@triton.jit
def slot_pointers(layer: tl.tensor, entry: tl.tensor, head: tl.tensor, slot: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Where `head` starts in `slot` of the block that a table `entry` names. `layer` has the cache's dtype."""
    unit: tl.constexpr = _UNIT_BYTES * 8 // layer.dtype.element_ty.primitive_bitwidth
    padded_dim: tl.constexpr = (DIM + 15) // 16 * 16
    return layer + (head * BLOCK_TOKENS + slot) * padded_dim + entry.to(tl.int64) * unit


@triton.jit
def _head_gains(
    query_weight: tl.tensor, key_weight: tl.tensor, is_query: tl.tensor, dims: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    query_gain = tl.load(query_weight + dims, dims < DIM, 0.0).to(tl.float32)
    return tl.where(is_query, query_gain, tl.load(key_weight + dims, dims < DIM, 0.0).to(tl.float32))


@Kernel
def rotate_and_store(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    layer_offset: tl.int64,
    qkv_stride: tl.int32,
    angles_stride: tl.int32,
    query_eps: tl.float32,
    key_eps: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """The grid is rows by runs of BLOCK_HEADS heads, of whichever kind. Each head is held as two halves."""
    half: tl.constexpr = (DIM + 1) // 2
    row = program_row()
    position = tl.load(positions + row)
    table_start = tl.load(table_starts + row)
    entry = tl.load(tables + table_start + position // BLOCK_TOKENS, table_start >= 0, 0)

    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    in_left = (head < HEADS + 2 * KV_HEADS) & (dims < half)
    in_right = (head < HEADS + 2 * KV_HEADS) & (dims < DIM - half)
    source = qkv + row * qkv_stride + head * DIM + dims
    left = tl.load(source, in_left, 0.0).to(tl.float32)
    right = tl.load(source + half, in_right, 0.0).to(tl.float32)

    if query_weight is not None:
        squares = tl.sum(left * left + right * right, 1, keep_dims=True)
        shrink = tl.rsqrt(squares / DIM + tl.where(is_query, query_eps, key_eps))
        left *= tl.where(is_value, 1.0, shrink * _head_gains(query_weight, key_weight, is_query, dims, DIM))
        right *= tl.where(is_value, 1.0, shrink * _head_gains(query_weight, key_weight, is_query, dims + half, DIM))
    if angles is not None:
        # Loaded for every head, so that they arrive in the heads' register layout. Values do not turn.
        turns = angles + row * angles_stride + dims + head * 0
        cos = tl.load(turns, in_left & ~is_value, 1.0)
        sin = tl.load(turns + half, in_left & ~is_value, 0.0)
        left, right = left * cos - right * sin, right * cos + left * sin

    if angles is not None or query_weight is not None:
        tl.debug_barrier()  # several warps may hold copies of an element, and all must read it first
        tl.store(source, left, in_left & is_query)
        tl.store(source + half, right, in_right & is_query)
    layer = (pool + layer_offset).to(qkv.dtype)
    target = slot_pointers(layer, entry, head - HEADS, position % BLOCK_TOKENS, DIM) + dims
    cached = tl.where(is_query, -1, table_start) >= 0
    tl.store(target, left, in_left & cached)
    tl.store(target + half, right, in_right & cached)
