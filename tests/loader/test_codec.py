import numpy as np
import pytest

from embermesh.loader import codec
from embermesh.loader.errors import Damaged


def weights(rng, tiles, scale=0.02):
    return ((rng.standard_normal(tiles * 2048, np.float32) * np.float32(scale)).view(np.uint32) >> 16).astype(np.uint16)


def unpack_as_documented(packed):
    at = codec.sections(packed[: codec.HEADER_BYTES].tobytes())
    assert at.nbytes == packed.size and at.nbytes % 4096 == 0
    assert all(offset % 1024 == 0 for offset in (at.table, at.body, at.positions, at.values))
    tiles = []
    for entry in packed[at.table :][: 4 * at.tiles].view(np.int32).tolist():
        data = packed[at.body + (entry >> 9) * 1024 :]
        if entry >> 8 & 1:
            tiles.append(data[:4096].view(np.uint16))
            continue
        low, codes = data[:2048].astype(np.uint16), data[2048:3072].astype(np.uint16)
        code = np.concatenate([codes & 15, codes >> 4])
        tiles.append((low & 128) << 8 | np.where(code == 0, 0, (entry & 255) + code) << 7 | low & 127)
    out = np.concatenate(tiles)
    positions = packed[at.positions :][: 4 * at.exceptions].view(np.int32)
    out[positions] = packed[at.values :][: 2 * at.exceptions].view(np.uint16)
    return out


def round_trip(values):
    packed = codec.pack(values.view(np.uint8))
    out = np.empty_like(values)
    codec.unpack(packed, out.view(np.uint8))
    assert np.array_equal(out, values)
    assert np.array_equal(unpack_as_documented(packed), values)
    return packed


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_values_is_restored_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    values = weights(rng, rng.integers(64, 96), 10.0 ** rng.uniform(-39, 37))
    special = np.array([0x0000, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x0001, 0x807F, 0x0080, 0x7F7F], np.uint16)
    values[rng.integers(0, 8 * 2048, 30)] = rng.choice(special, 30)
    values[rng.integers(0, values.size, 500)] &= rng.integers(0, 1 << 16, 500, np.uint16) & np.uint16(0x80FF)
    for tile in rng.integers(0, 64, 4):
        values[tile * 2048 :][:2048] = rng.integers(0, 1 << 16, 2048) * rng.integers(0, 2)
    round_trip(values)


def test_every_bit_pattern_survives_in_a_packed_tile():
    at = codec.sections(round_trip(np.pad(np.arange(1 << 16, dtype=np.uint16), (0, 3 << 16))))
    assert at.exceptions > 0 and at.positions - at.body == at.tiles * codec.PACKED_TILE_BYTES


def test_weights_shrink_by_a_quarter_even_when_half_are_zero():
    values = weights(np.random.default_rng(0), 1024)
    assert round_trip(values).size < 0.755 * values.nbytes
    values[::2] = 0
    assert round_trip(values).size < 0.755 * values.nbytes


def test_noise_is_left_raw():
    assert codec.pack(np.random.default_rng(0).integers(0, 256, 64 * 4096, np.uint8)) is None


def test_a_damaged_chunk_is_refused_or_unpacked_within_bounds():
    rng = np.random.default_rng(0)
    values = weights(rng, 64)
    packed = codec.pack(values.view(np.uint8))
    at = codec.sections(packed)
    structure = [*range(codec.HEADER_BYTES), *range(at.table, at.table + 256), *range(at.positions, at.positions + 16)]
    refused = 0
    for _ in range(500):
        damaged, out = packed.copy(), np.zeros(values.nbytes + 4096, np.uint8)
        damaged[rng.choice(structure)] = rng.integers(256)
        try:
            codec.unpack(damaged, out[:-4096])
        except Damaged:
            refused += 1
        assert not out[-4096:].any()
    assert refused
