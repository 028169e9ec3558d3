"""GPT-2."""

from typing import Any

from .architecture import Architecture, Family, activation, module

_LAYER = "transformer.h.{i}."


def gpt2(config: Any) -> Family:
    """Learned positions, LayerNorm, and projections stored as [in, out]."""
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    layers = range(config.n_layer)
    architecture = Architecture(
        vocab_size=config.vocab_size,
        embedding_size=config.n_embd,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        max_context=config.n_positions,
        windows=[0 for _ in layers],
        attention_scales=[scale / (i + 1) if config.scale_attn_by_inverse_layer_idx else scale for i in layers],
        activation=activation(config.activation_function),
        gated=False,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
    )
    modules = {
        "embedding": module("transformer.wte"),
        "positions": module("transformer.wpe"),
        "attention_norm": module(_LAYER + "ln_1", bias=True),
        "qkv": module(_LAYER + "attn.c_attn", bias=True, transposed=True),
        "attention_out": module(_LAYER + "attn.c_proj", bias=True, transposed=True),
        "mlp_norm": module(_LAYER + "ln_2", bias=True),
        "mlp_in": module(_LAYER + "mlp.c_fc", bias=True, transposed=True),
        "mlp_out": module(_LAYER + "mlp.c_proj", bias=True, transposed=True),
        "final_norm": module("transformer.ln_f", bias=True),
        "head": module("lm_head"),
    }
    return Family(architecture, modules, "transformer.")
