"""How attention is cut into programs. The figures are for an H100, where a program may have 227 KiB of shared memory."""

from functools import cache
from typing import NamedTuple

from .launch import ceil_div, power_of_two

TILE_QUERIES = 128  # (row, query head) pairs in a prefill tile: 64 for each of two warp groups
MOST_SPLITS = 64

_RESIDENT_DECODES = 3  # programs that one multiprocessor holds
_LEAST_SPLITS = 4


class Tiling(NamedTuple):
    """One program's block sizes, warps and pipeline stages."""

    dim: int
    queries: int
    keys: int
    warps: int
    stages: int


@cache
def prefill_tiling(head_dim: int, element_bytes: int) -> Tiling:
    dim = max(16, power_of_two(head_dim))
    if element_bytes == 4:  # IEEE products bypass the tensor cores and hold their operands in registers
        return Tiling(dim, 32, 32, 8, 2)
    return Tiling(dim, TILE_QUERIES, 128 if dim <= 128 else 32, 8, 3)


@cache
def decode_tiling(head_dim: int, element_bytes: int, group: int) -> Tiling:
    dim, queries = max(16, power_of_two(head_dim)), max(16, power_of_two(group))
    if element_bytes == 4:
        return Tiling(dim, queries, 32, 8, 2)
    return Tiling(dim, queries, 64 if dim <= 128 else 32, 4, 3)


def decode_splits(programs: int, room: int, multiprocessors: int) -> tuple[int, int]:
    """How many ways to split `programs` (row, key head) pairs, at most `room`, and the fewest keys worth a split.

    A small batch is split until it fills the device in one wave. A large one fills it already, and keeps a few
    splits that only its long rows use, so that one of those does not hold up the step.
    """
    splits = max(_LEAST_SPLITS, _RESIDENT_DECODES * multiprocessors // max(programs, 1))
    return max(1, min(splits, MOST_SPLITS, room)), 64 * ceil_div(programs, 128)
