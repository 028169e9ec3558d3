import numpy as np
import pytest
import torch

from embermesh.engine.kernels.gpu.unpack import unpack
from embermesh.loader import codec


def weights(tiles):
    values = torch.randn(tiles, codec.TILE_VALUES, generator=torch.Generator().manual_seed(0)) / 50
    return values.bfloat16().view(torch.uint16).numpy()


def awkward():
    """Raw tiles, special values, and more exceptions than one program restores."""
    tiles = weights(24)
    tiles[3] = np.random.default_rng(0).integers(0, 1 << 16, codec.TILE_VALUES)
    tiles[5, :4] = [0x0000, 0x8000, 0x0001, 0x807F]
    tiles[6, :3] = [0x7F80, 0xFF80, 0xFFC1]
    tiles[8:12, ::20] = 0x8085
    tiles[-1] = 0x7FC0
    tiles[-1, -1] = 0x0101
    return tiles


@pytest.mark.parametrize("tiles", [weights(16), awkward(), weights(16) * 0], ids=["plain", "awkward", "zeros"])
def test_the_kernel_restores_what_the_codec_packed_bit_for_bit(tiles):
    raw = tiles.reshape(-1).view(np.uint8)
    packed = codec.pack(raw)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    out = torch.full((raw.size + 4096,), 0xAB, dtype=torch.uint8, device=device)
    unpack(torch.tensor(packed, device=device), codec.sections(packed), out)
    assert np.array_equal(out[: raw.size].cpu(), raw)
    assert (out[raw.size :] == 0xAB).all()
