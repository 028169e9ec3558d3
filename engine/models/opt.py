"""OPT."""

from typing import Any

from .architecture import Architecture, Family, activation, module

_LAYER = "model.decoder.layers.{i}."


def opt(config: Any) -> Family:
    """Learned positions that start at row 2. OPT-350M normalises after each block and has narrow embeddings."""
    if not config.layer_norm_elementwise_affine:
        raise ValueError("layer_norm_elementwise_affine=false is not supported.")
    if config._remove_final_layer_norm and config.do_layer_norm_before:
        raise ValueError("_remove_final_layer_norm=true is not supported.")
    head_dim = config.hidden_size // config.num_attention_heads
    layers, biased = config.num_hidden_layers, config.enable_bias
    architecture = Architecture(
        vocab_size=config.vocab_size,
        embedding_size=config.word_embed_proj_dim,
        hidden_size=config.hidden_size,
        mlp_size=config.ffn_dim,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        max_context=config.max_position_embeddings,
        windows=[0] * layers,
        attention_scales=[head_dim**-0.5] * layers,
        activation=activation(config.activation_function),
        gated=False,
        norm_eps=1e-5,
        centered_norm=True,
        post_norm=not config.do_layer_norm_before,
        first_position=2,
    )
    modules = {
        "embedding": module("model.decoder.embed_tokens"),
        "positions": module("model.decoder.embed_positions"),
        "attention_norm": module(_LAYER + "self_attn_layer_norm", bias=True),
        "qkv": module(*(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"), bias=biased),
        "attention_out": module(_LAYER + "self_attn.out_proj", bias=biased),
        "mlp_norm": module(_LAYER + "final_layer_norm", bias=True),
        "mlp_in": module(_LAYER + "fc1", bias=biased),
        "mlp_out": module(_LAYER + "fc2", bias=biased),
        "final_norm": module("model.decoder.final_layer_norm", bias=True),
        "head": module("lm_head"),
    }
    if architecture.post_norm:  # the norm after one block is the norm before the next
        modules["attention_norm"] = module("model.decoder.layers.{previous}.final_layer_norm", bias=True)
        modules["mlp_norm"] = module(_LAYER + "self_attn_layer_norm", bias=True)
        modules["final_norm"] = modules["attention_norm"]
    if config.word_embed_proj_dim != config.hidden_size:
        modules["widen"] = module("model.decoder.project_in")
        modules["narrow"] = module("model.decoder.project_out")
    return Family(architecture, modules, "model.")
