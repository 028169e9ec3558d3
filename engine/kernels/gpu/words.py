"""A copy that runs on the multiprocessors, which can read pinned host memory, instead of on a copy engine."""

# pyright: reportInvalidTypeForm=false, reportArgumentType=false

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from .launch import Kernel, ceil_div, launch

_BLOCK = tl.constexpr(1024)


def copy_words(source: Tensor, out: Tensor, launch: Callable[..., None] = launch) -> None:
    """Queue a copy of flat int32 `source` to the start of `out`."""
    count = source.shape[0]
    if count > out.shape[0]:
        raise ValueError(f"Cannot copy {count} values to a tensor of {out.shape[0]}.")
    launch(_copy_words, (ceil_div(count, _BLOCK.value), 1, 1), source, out, count)


@Kernel
def _copy_words(source: tl.tensor, out: tl.tensor, count: tl.int32) -> None:
    indices = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(out + indices, tl.load(source + indices, indices < count), indices < count)
