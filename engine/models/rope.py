"""RoPE frequencies from a model's config."""

from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


class Rope(NamedTuple):
    """Frequencies that hold for every position below `max_context`."""

    frequencies: list[float]
    scale: float
    max_context: int


def read_rope(config: Any, head_dim: int) -> Rope:
    """Dynamic and longrope scaling change all frequencies past some length, so their context ends there."""
    settings = config.rope_parameters
    kind = settings.get("rope_type", "default")
    if kind not in SCALINGS:
        raise ValueError(f"its RoPE scaling {kind!r} is not supported. These are: {', '.join(SCALINGS)}.")
    if settings.get("partial_rotary_factor", 1.0) != 1.0:
        raise ValueError("its partial_rotary_factor is not supported.")
    if kind == "default":
        frequencies, scale = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    context = config.max_position_embeddings
    if kind == "yarn" and settings.get("factor"):
        context = max(context, int(settings["original_max_position_embeddings"] * settings["factor"]))
    elif kind == "longrope":
        context = min(context, settings["original_max_position_embeddings"])
    return Rope(frequencies.tolist(), float(scale), context)
