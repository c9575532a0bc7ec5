"""The architectures that the torch engine runs. This needs no torch, so a refusal comes at once."""

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def unsupported(checkpoint: Checkpoint, what: str, fix: str = "Use a checkpoint without it") -> DraftlineError:
    return DraftlineError(f"Model {checkpoint.name!r} has {what}, which is not supported. {fix}.")


def check_supported(checkpoint: Checkpoint) -> str:
    """Returns its model type."""
    settings = checkpoint.read_json("config.json")
    kind, classes = str(settings.get("model_type")), settings.get("architectures")
    if kind not in _CLASSES or (classes and classes != [_CLASSES[kind]]):
        named = f"{classes[0]!r} ({kind!r})" if classes and isinstance(classes, list) else repr(kind)
        raise unsupported(checkpoint, f"the architecture {named}", f"Use one of {', '.join(_CLASSES.values())}")
    for option in ("quantization_config", "draft_vocab_size"):
        if settings.get(option):
            raise unsupported(checkpoint, option)
    return kind
