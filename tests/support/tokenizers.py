"""Tiny real tokenizers."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<s>", "</s>", "<unk>"]
BOS, EOS = 0, 1
ALPHABET = string.ascii_lowercase + " :.END"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}.{% endfor %}a:"


def _wrap(tokenizer, template):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


def _numbered(tokens):
    return {token: index for index, token in enumerate([*SPECIALS, *tokens])}


def letters(alphabet=ALPHABET, template=TEMPLATE):
    """One token for each character. Both it and its template add BOS."""
    tokenizer = Tokenizer(models.BPE(_numbered(alphabet), [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return _wrap(tokenizer, template)


def byte_level():
    """As GPT-2's, with one merge that straddles two characters."""
    straddle = ("Ĥ", "ð")  # the last byte of U+1F642, and its first
    vocab = _numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), "".join(straddle)])
    tokenizer = Tokenizer(models.BPE(vocab, [straddle]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _wrap(tokenizer, TEMPLATE)


def sentencepiece():
    """As Llama 2's: words lead with a space, the first one is dropped, and rare characters fall back to bytes."""
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(_numbered(pieces), merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(tokenizer, TEMPLATE)
