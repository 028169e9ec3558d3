"""The lossless 12-bit form of one chunk.

A raw chunk is T tiles of 4,096 bytes, each read as 2,048 little-endian 16-bit values with bfloat16's fields:
sign (bit 15), exponent (bits 14..7) and mantissa (bits 6..0). Any bytes survive the round trip, whatever they mean.
Tensors are 4 KiB aligned, so no tile spans two. A packed chunk has five sections, in this order. Each starts at a
multiple of 1,024 bytes, and zeros pad the whole to a multiple of 4,096. `sections` gives their offsets.

header     uint32[4]: the magic b"E12\\x01", T, the body's size in bytes, and the number of exceptions E.
table      int32[T]. For tile t, with e = table[t]:
               start = (e >> 9) * 1024    where the tile lies, counted from the start of the body
               raw   = (e >> 8) & 1
               base  = e & 255
body       The tiles, in order. A raw tile is its 4,096 bytes, unchanged. A packed tile is 3,072 bytes:
               uint8 low[2048]       low[i] = sign << 7 | mantissa, of value i
               uint8 codes[1024]     codes[j] & 15 is the code of value j; codes[j] >> 4 that of value j + 1024
           Value i is (low[i] & 128) << 8 | exponent << 7 | low[i] & 127, where
               exponent = 0 if code == 0 else base + code
positions  int32[E], ascending. Each counts 16-bit values from the start of the raw chunk.
values     uint16[E]. After every tile is restored: out[positions[k]] = values[k].

A tile's 15 exponents end at its largest. Smaller ones, other than zero, are the exceptions, and they occur only in
packed tiles. A tile with more than 128 of them stays raw.
"""

import struct
from typing import NamedTuple

import numpy as np
from numba import njit

from .checkpoint import ALIGN_BYTES, round_up
from .errors import Damaged

TILE_BYTES = 4096
TILE_VALUES = 2048
PACKED_TILE_BYTES = 3072
HEADER_BYTES = 16

_HEADER = struct.Struct("<4sIII")
_MAGIC = b"E12\x01"
_UNIT = 1024
_HALF = TILE_VALUES // 2
_RAW = 256
_MAX_EXCEPTIONS = 128


class Sections(NamedTuple):
    """Counts, then byte offsets from the start of a packed chunk, then its padded size."""

    tiles: int
    exceptions: int
    table: int
    body: int
    positions: int
    values: int
    nbytes: int


def sections(packed: bytes | memoryview | np.ndarray) -> Sections:
    """Read the header of a packed chunk, of which the first HEADER_BYTES are enough."""
    magic, tiles, body_bytes, exceptions = _HEADER.unpack(bytes(packed[:HEADER_BYTES]))
    if magic != _MAGIC:
        raise Damaged(f"A packed chunk starts with {magic!r}, not {_MAGIC!r}.")
    return _lay_out(tiles, body_bytes, exceptions)


def pack(raw: np.ndarray) -> np.ndarray | None:
    """Pack whole tiles, given as uint8. Returns None if that would save less than an eighth."""
    tiles = raw.view(np.uint16).reshape(-1, TILE_VALUES)
    table = np.empty(len(tiles), np.int32)
    body_bytes, exceptions = _survey(tiles, table)
    at = _lay_out(len(tiles), body_bytes, exceptions)
    if at.nbytes * 8 > raw.size * 7:
        return None
    packed = np.zeros(at.nbytes, np.uint8)
    _HEADER.pack_into(packed.data, 0, _MAGIC, at.tiles, body_bytes, exceptions)
    stored_table, body, positions, values = _views(packed, at)
    stored_table[:] = table
    _pack(tiles, table, body, positions, values)
    return packed


def unpack(packed: np.ndarray, out: np.ndarray) -> None:
    """Restore a chunk into `out`, which has exactly its raw size. Both are uint8; any offset is checked first."""
    at = sections(packed)
    if at.nbytes > packed.size or at.tiles * TILE_BYTES != out.size:
        raise Damaged(f"A packed chunk of {packed.size} bytes does not unpack to {out.size}.")
    table, body, positions, values = _views(packed, at)
    ends = (table.view(np.uint32) >> 9).astype(np.int64) * _UNIT + np.where(table & _RAW, TILE_BYTES, PACKED_TILE_BYTES)
    if ends.max(initial=0) > body.size or positions.view(np.uint32).max(initial=0) >= out.size // 2:
        raise Damaged("A packed chunk points outside itself.")
    _unpack(table, body, out.view(np.uint16).reshape(-1, TILE_VALUES))
    out.view(np.uint16)[positions] = values


def compile_kernels() -> None:
    """Compile now, or read Numba's cache, so that no load has to."""
    raw = np.zeros(16 * TILE_BYTES, np.uint8)
    packed = pack(raw)
    assert packed is not None
    unpack(packed, raw)


def _lay_out(tiles: int, body_bytes: int, exceptions: int) -> Sections:
    body = _UNIT + round_up(4 * tiles, _UNIT)
    positions = body + round_up(body_bytes, _UNIT)
    values = positions + round_up(4 * exceptions, _UNIT)
    return Sections(tiles, exceptions, _UNIT, body, positions, values, round_up(values + 2 * exceptions, ALIGN_BYTES))


def _views(packed: np.ndarray, at: Sections) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return (
        packed[at.table :][: 4 * at.tiles].view(np.int32),
        packed[at.body : at.positions],
        packed[at.positions :][: 4 * at.exceptions].view(np.int32),
        packed[at.values :][: 2 * at.exceptions].view(np.uint16),
    )


# Numba widens integers to 64 bits. The casts below narrow them again, so that LLVM fills whole vectors.


@njit(inline="always")
def _exponent(value: np.uint16) -> np.uint8:
    return np.uint8(value >> 7)


@njit(inline="always")
def _is_exception(value: np.uint16, base: np.uint8) -> np.bool_:
    return np.uint8(_exponent(value) - 1) < base


@njit(inline="always")
def _count_exceptions(tile: np.ndarray, base: np.uint8) -> np.uint16:
    count = np.uint16(0)
    for i in range(tile.size):
        count = np.uint16(count + _is_exception(tile[i], base))
    return count


@njit(inline="always")
def _code(value: np.uint16, base: np.uint8) -> np.uint8:
    return np.uint8(max(_exponent(value), base) - base)


@njit(inline="always")
def _value(low: np.uint8, code: np.uint8, base: np.uint8) -> np.uint16:
    exponent = np.uint8(base + code) if code else np.uint8(0)
    return np.uint16((np.uint16(low) & 128) << 8 | np.uint16(exponent) << 7 | low & 127)


@njit(nogil=True, cache=True)
def _survey(tiles: np.ndarray, table: np.ndarray) -> tuple[int, int]:
    """Fill the table. Returns the size of the body and the number of exceptions."""
    start = exceptions = 0
    for t in range(len(tiles)):
        tile = tiles[t]
        top = np.uint8(15)
        for i in range(TILE_VALUES):
            top = max(top, _exponent(tile[i]))
        base = np.uint8(top - 15)
        count = int(_count_exceptions(tile, base))
        raw = count > _MAX_EXCEPTIONS
        table[t] = start // _UNIT << 9 | (_RAW if raw else int(base))
        start += TILE_BYTES if raw else PACKED_TILE_BYTES
        exceptions += 0 if raw else count
    return start, exceptions


@njit(nogil=True, cache=True)
def _pack(tiles: np.ndarray, table: np.ndarray, body: np.ndarray, positions: np.ndarray, values: np.ndarray) -> None:
    found = 0
    for t in range(len(tiles)):
        tile, out, base = tiles[t], body[(table[t] >> 9) * _UNIT :], np.uint8(table[t])
        if table[t] & _RAW:
            source = tile.view(np.uint8)
            for i in range(TILE_BYTES):
                out[i] = source[i]
            continue
        for i in range(TILE_VALUES):
            out[i] = tile[i] >> 8 & 128 | tile[i] & 127
        for j in range(_HALF):
            out[TILE_VALUES + j] = _code(tile[j], base) | _code(tile[_HALF + j], base) << 4
        if _count_exceptions(tile, base):
            for i in range(TILE_VALUES):
                if _is_exception(tile[i], base):
                    positions[found], values[found] = t * TILE_VALUES + i, tile[i]
                    found += 1


@njit(nogil=True, cache=True)
def _unpack(table: np.ndarray, body: np.ndarray, tiles: np.ndarray) -> None:
    for t in range(len(tiles)):
        tile, data, base = tiles[t], body[(table[t] >> 9) * _UNIT :], np.uint8(table[t])
        if table[t] & _RAW:
            out = tile.view(np.uint8)
            for i in range(TILE_BYTES):
                out[i] = data[i]
            continue
        for j in range(_HALF):
            tile[j] = _value(data[j], np.uint8(data[TILE_VALUES + j] & 15), base)
        for j in range(_HALF):
            tile[_HALF + j] = _value(data[_HALF + j], np.uint8(data[TILE_VALUES + j] >> 4), base)
