"""From a model's config and tensor names to the recipe for its checkpoint."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from transformers import CONFIG_MAPPING

from ...loader.recipe import DType, Layout, Recipe, SourceTensor, TensorPlan
from .architecture import Architecture, Family
from .gpt2 import gpt2
from .llama import llama, mistral, qwen2, qwen3
from .opt import opt
from .text import export_text

FAMILIES: dict[str, Callable[[Any], Family]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
    "opt": opt,
}


@dataclass(frozen=True)
class ModelPlanner:
    """Plans checkpoints for one kind of device. A `dtype` of None keeps the source's."""

    dtype: DType | None
    layout: Layout

    def __call__(self, folder: Path, tensors: Mapping[str, SourceTensor]) -> Recipe:
        config = _read_config(folder)
        family = FAMILIES[config.model_type](config)
        if family.architecture.heads % family.architecture.kv_heads:
            raise ValueError("its attention heads are not a multiple of its key-value heads.")
        if config.tie_word_embeddings:
            family = _with_either_tied_name(family, tensors)
        embedding = _find(family.modules["embedding"].sources[0] + ".weight", family, tensors)
        architecture = replace(family.architecture, dtype=self.dtype or cast(DType, tensors[embedding].dtype))
        plans = tuple(self._tensors(family._replace(architecture=architecture), tensors, config.tie_word_embeddings))
        files = export_text(folder, config)
        chat = json.loads(files["text.json"])["chat_template"] is not None
        return Recipe(plans, {"family": config.model_type, "chat": chat, "architecture": asdict(architecture)}, files)

    def _tensors(self, family: Family, tensors: Mapping[str, SourceTensor], tied: bool) -> Iterator[TensorPlan]:
        architecture = family.architecture
        for name, role, layer, shape in _execution_order(architecture, tied):
            module = family.modules.get(role)
            if module is None or (role == "attention_norm" and layer == 0 and architecture.post_norm):
                continue
            if role == "head" and tied and "lm_head.weight" not in tensors:
                continue
            for part, part_shape in (("weight", shape), ("bias", shape[:1]))[: 1 + module.bias]:
                names = (f"{source.format(i=layer, previous=layer - 1)}.{part}" for source in module.sources)
                matrix = len(part_shape) == 2
                lookup = role == "embedding" and not tied
                yield TensorPlan(
                    name=f"{name}.{part}",
                    sources=tuple(_find(source, family, tensors) for source in names),
                    shape=part_shape,
                    dtype=architecture.dtype if matrix or self.layout == "rows" else "float32",
                    layout=self.layout if matrix and not lookup else "rows",
                    transposed=matrix and module.transposed,
                    twin="embedding.weight" if role == "head" and tied else None,
                    lookup=lookup,
                )


def _read_config(folder: Path) -> Any:
    try:
        settings = dict(json.loads((folder / "config.json").read_bytes()))
    except FileNotFoundError:
        raise ValueError("it has no config.json. Give the folder that transformers saved the model in.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"its config.json is not a JSON object: {error}.") from None
    if quantisation := settings.get("quantization_config") or settings.get("quantization"):
        method = quantisation.get("quant_method", "an unnamed method")
        raise ValueError(f"it is quantised with {method}, which is not supported. Use the unquantised model.")
    kind, classes = settings.get("model_type"), settings.get("architectures") or []
    if kind not in FAMILIES or not all(name.endswith(("ForCausalLM", "Model")) for name in classes):
        named = f"{kind!r} ({', '.join(classes)})" if classes else repr(kind)
        raise ValueError(
            f"its architecture {named} is not supported. These causal language models are: {', '.join(FAMILIES)}."
        )
    try:
        return CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:  # transformers reports a bad field with any of a dozen exception types
        raise ValueError(f"its config.json is not valid: {error}") from error


def _with_either_tied_name(family: Family, tensors: Mapping[str, SourceTensor]) -> Family:
    """A tied table may have been saved only as the head."""
    name = family.modules["embedding"].sources[0] + ".weight"
    if {name, name.removeprefix(family.base_prefix)} & tensors.keys() or "lm_head.weight" not in tensors:
        return family
    return family._replace(modules={**family.modules, "embedding": family.modules["head"]})


def _find(name: str, family: Family, tensors: Mapping[str, SourceTensor]) -> str:
    """The source's name for a tensor, which must be there and be unquantised."""
    found = name if name in tensors else name.removeprefix(family.base_prefix)
    if found not in tensors:
        raise ValueError(f"its weights lack the tensor {name}. Download it again.")
    if tensors[found].dtype not in get_args(DType):
        raise ValueError(f"its tensor {found} is quantised to {tensors[found].dtype}, which is not supported.")
    return found


def _execution_order(a: Architecture, tied: bool) -> Iterator[tuple[str, str, int, tuple[int, ...]]]:
    """Every role that a family may fill: its name in the checkpoint, the role, its layer and its weight's shape.

    An untied embedding table comes last, because a first step fetches only the rows that it needs.
    """
    embedding = {"embedding": (a.vocab_size, a.embedding_size)}
    before = {
        "widen": (a.hidden_size, a.embedding_size),
        "positions": (a.max_context + a.first_position, a.hidden_size),
    }
    layer = {
        "attention_norm": (a.hidden_size,),
        "qkv": (a.qkv_size, a.hidden_size),
        "query_norm": (a.head_dim,),
        "key_norm": (a.head_dim,),
        "attention_out": (a.hidden_size, a.heads * a.head_dim),
        "mlp_norm": (a.hidden_size,),
        "mlp_in": (a.mlp_input_size, a.hidden_size),
        "mlp_out": (a.hidden_size, a.mlp_size),
    }
    after = {
        "final_norm": (a.hidden_size,),
        "narrow": (a.embedding_size, a.hidden_size),
        "head": (a.vocab_size, a.embedding_size),
    }
    yield from ((role, role, 0, shape) for role, shape in (embedding | before if tied else before).items())
    for index in range(a.layers):
        yield from ((f"layers.{index}.{role}", role, index, shape) for role, shape in layer.items())
    yield from ((role, role, a.layers, shape) for role, shape in (after if tied else after | embedding).items())
