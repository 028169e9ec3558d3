"""A model's tokenizer, chat template and end tokens, in a form that needs no model classes to use."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def export_text(folder: Path, config: Any) -> dict[str, bytes]:
    """The files `tokenizer.json` and `text.json` of a checkpoint.

    The tokenizer is saved as transformers builds it, which may differ from the source's own tokenizer.json.
    """
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise ValueError(f"it has no tokenizer. Save one beside the weights ({' or '.join(_VOCABULARIES)}).")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        pipeline = tokenizer.backend_tokenizer
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"its tokenizer cannot be read: {error}") from error
    pipeline.no_truncation()
    pipeline.no_padding()
    generation_path = folder / "generation_config.json"
    generation = json.loads(generation_path.read_bytes()) if generation_path.exists() else {}
    end_tokens: set[int] = set()
    for tokens in (generation.get("eos_token_id", config.eos_token_id), tokenizer.eos_token_id):
        end_tokens.update(tokens if isinstance(tokens, list) else [] if tokens is None else [tokens])
    template = tokenizer.chat_template
    text = {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
        "end_tokens": sorted(token for token in end_tokens if 0 <= token < config.vocab_size),
    }
    return {"tokenizer.json": pipeline.to_str().encode(), "text.json": json.dumps(text).encode()}
