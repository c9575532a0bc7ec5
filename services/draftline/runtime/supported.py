"""The architectures that the torch engine runs. This needs no torch, so a refusal comes at once."""

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "mimo": "MiMoForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def unsupported(checkpoint: Checkpoint, what: str, fix: str = "Use a checkpoint without it") -> DraftlineError:
    return DraftlineError(f"Model {checkpoint.name!r} has {what}, which is not supported. {fix}.")


def check_supported(checkpoint: Checkpoint) -> str:
    """Returns the model type whose layers it has."""
    settings = checkpoint.read_json("config.json")
    kind, classes = str(settings.get("model_type")), settings.get("architectures")
    if kind not in _CLASSES or (classes and classes != [_CLASSES[kind]]):
        named = f"{classes[0]!r} ({kind!r})" if classes and isinstance(classes, list) else repr(kind)
        raise unsupported(checkpoint, f"the architecture {named}", f"Use one of {', '.join(_CLASSES.values())}")
    if settings.get("quantization_config"):
        raise unsupported(checkpoint, "quantization_config")
    if settings.get("draft_vocab_size"):
        raise unsupported(checkpoint, "draft_vocab_size", "It is a drafter: give it to --draft")
    return "qwen2" if kind == "mimo" else kind


def mtp_layer_name(checkpoint: Checkpoint) -> str | None:
    """Where a checkpoint of this architecture keeps its multi-token prediction layer."""
    names = {"glm4_moe": f"model.layers.{checkpoint.config.num_hidden_layers}", "mimo": "model.mtp_layers.0"}
    return names.get(checkpoint.read_json("config.json")["model_type"])
