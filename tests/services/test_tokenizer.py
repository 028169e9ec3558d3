"""Tokenizers of the SentencePiece kind, which the tiny models do not have."""

import random

from tokenizers import Tokenizer, decoders, models, normalizers

from embermesh.services.detokenizer import Detokenizer
from embermesh.services.tokenizer import Vocabulary


def sentencepiece():
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


def test_an_answer_reads_as_the_tokenizer_decodes_it_and_a_continuation_keeps_its_space():
    tokenizer, draw = sentencepiece(), random.Random(0)
    vocabulary = Vocabulary(tokenizer.to_str().encode())
    for _ in range(100):
        text = "".join(draw.choices("ab  \né🙂漢", k=12))
        for opens_text in (True, False):
            detokenizer = Detokenizer(vocabulary, (), opens_text)
            pieces = [detokenizer.add(token, True) for token in [0, *tokenizer.encode(text).ids, 9999]]
            assert "".join(pieces) + detokenizer.finish() == ("" if opens_text else " ") + text
