"""Restores a chunk from the 12-bit form that `loader.codec` specifies."""

# pyright: reportInvalidTypeForm=false, reportArgumentType=false, reportOperatorIssue=false
# pyright: reportAttributeAccessIssue=false, reportOptionalMemberAccess=false, reportReturnType=false

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from ....loader import codec
from .launch import Kernel, ceil_div, launch

_HALF = tl.constexpr(codec.TILE_VALUES // 2)
_BLOCK_EXCEPTIONS = tl.constexpr(256)


def unpack(packed: Tensor, at: codec.Sections, out: Tensor, launch: Callable[..., None] = launch) -> None:
    """Queue the restoring of `packed`, whose header says `at`, to the start of `out`. Both are uint8."""
    launch(_restore_tiles, (at.tiles, 1, 1), packed, out, at.table, at.body)
    grid = ceil_div(at.exceptions, _BLOCK_EXCEPTIONS.value), 1, 1
    launch(_restore_exceptions, grid, packed, out, at.positions, at.values, at.exceptions)


@triton.jit
def _value(low: tl.tensor, code: tl.tensor, base: tl.tensor) -> tl.tensor:
    low = low.to(tl.int32)
    return ((low & 128) << 8 | tl.where(code == 0, 0, base + code) << 7 | low & 127).to(tl.int16)


@Kernel
def _restore_tiles(packed: tl.tensor, out: tl.tensor, table_offset: tl.int32, body_offset: tl.int32) -> None:
    tile = tl.program_id(0)
    entry = tl.load((packed + table_offset).to(tl.pointer_type(tl.int32)) + tile)
    source = packed + body_offset + (entry >> 9) * 1024
    half = tl.arange(0, _HALF)
    target = out.to(tl.pointer_type(tl.int16)) + tile * (2 * _HALF) + half
    if entry & 256 != 0:
        raw = source.to(tl.pointer_type(tl.int16)) + half
        first, second = tl.load(raw), tl.load(raw + _HALF)
    else:
        codes = tl.load(source + 2 * _HALF + half).to(tl.int32)
        first = _value(tl.load(source + half), codes & 15, entry & 255)
        second = _value(tl.load(source + _HALF + half), codes >> 4, entry & 255)
    tl.store(target, first)
    tl.store(target + _HALF, second)


@Kernel
def _restore_exceptions(
    packed: tl.tensor, out: tl.tensor, positions_offset: tl.int32, values_offset: tl.int32, count: tl.int32
) -> None:
    indices = tl.program_id(0) * _BLOCK_EXCEPTIONS + tl.arange(0, _BLOCK_EXCEPTIONS)
    positions = tl.load((packed + positions_offset).to(tl.pointer_type(tl.int32)) + indices, indices < count, 0)
    values = tl.load((packed + values_offset).to(tl.pointer_type(tl.int16)) + indices, indices < count)
    tl.store(out.to(tl.pointer_type(tl.int16)) + positions, values, indices < count)
