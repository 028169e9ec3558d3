"""The tensors that one step computes on."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..kernels.interface import Rows


class Activations(NamedTuple):
    """A buffer for each stage of a layer, all with the same rows."""

    residual: Tensor
    delta: Tensor  # a block's output, which the next norm adds to the residual stream
    normed: Tensor
    embedded: Tensor
    qkv: Tensor
    attended: Tensor
    mlp_in: Tensor
    mlp_out: Tensor
    angles: Tensor
    lse: Tensor


@dataclass(frozen=True)
class Batch:
    """A step's inputs and outputs on the device."""

    tokens: Tensor
    latest: Tensor  # the tokens that the previous step drew
    rows: list[Rows]  # per cache group
    logit_rows: Tensor | None  # None is all of them
    every: Activations
    picked: Activations  # for the rows with logits, after the last attention
    logits: Tensor
    scratch: Tensor
    embedding: Tensor | None = None  # stands in for the model's table
