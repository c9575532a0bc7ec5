"""Reads what a config asks of the forward pass, and refuses by name what that can't run exactly."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from draftline.checkpoint import Checkpoint
from draftline.runtime.supported import check_supported, unsupported

# The other kinds change with the length of the whole batch, and the text would then change with it.
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate_size: int
    normalise: bool
    layers: frozenset[int]


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer
    eps: float
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool
    has_qk_norm: bool
    is_tied: bool
    experts: Experts | None
    rope_frequencies: Tensor  # [head_dim / 2]
    rope_scale: float
    stored_dtype: torch.dtype

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must hold."""
        hidden, queries, keys = (
            self.hidden_size,
            self.num_heads * self.head_dim,
            self.num_kv_heads * self.head_dim,
        )
        shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}

        def add_linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> None:
            shapes[f"{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"{name}.bias"] = (outputs,)

        def add_mlp(name: str, size: int) -> None:
            add_linear(f"{name}.gate_proj", size, hidden, self.has_mlp_bias)
            add_linear(f"{name}.up_proj", size, hidden, self.has_mlp_bias)
            add_linear(f"{name}.down_proj", hidden, size, self.has_mlp_bias)

        add_linear("model.embed_tokens", self.vocab_size, hidden)
        if not self.is_tied:
            add_linear("lm_head", self.vocab_size, hidden)
        for index in range(self.num_layers):
            layer = f"model.layers.{index}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{layer}.{norm}.weight"] = (hidden,)
            for name, size in (("q", queries), ("k", keys), ("v", keys)):
                add_linear(f"{layer}.self_attn.{name}_proj", size, hidden, self.has_qkv_bias)
            add_linear(f"{layer}.self_attn.o_proj", hidden, queries, self.has_output_bias)
            if self.has_qk_norm:
                shapes |= {f"{layer}.self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
            if self.experts and index in self.experts.layers:
                add_linear(f"{layer}.mlp.gate", self.experts.count, hidden)
                for expert in range(self.experts.count):
                    add_mlp(f"{layer}.mlp.experts.{expert}", self.experts.intermediate_size)
            else:
                add_mlp(f"{layer}.mlp", self.intermediate_size)
        return shapes

    def num_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    kind = check_supported(checkpoint)
    refuse = functools.partial(unsupported, checkpoint)
    config = checkpoint.config
    rope = config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        raise refuse(f"hidden_act {config.hidden_act!r}")
    if rope.get("rope_type") not in _STATIC_ROPE:
        raise refuse(f"rope_type {rope.get('rope_type')!r}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise refuse("partial_rotary_factor")
    if getattr(config, "is_causal", True) is False:
        raise refuse("is_causal false")

    layers = range(config.num_hidden_layers)
    window = None if kind == "llama" else config.sliding_window
    layer_types = getattr(config, "layer_types", None)
    if layer_types and kind in ("qwen2", "qwen3") and set(layer_types) <= {"full_attention", "sliding_attention"}:
        windows = tuple(window if layer_type == "sliding_attention" else None for layer_type in layer_types)
    elif layer_types and (window or set(layer_types) != {"full_attention"}):
        raise refuse(f"layer_types {sorted(set(layer_types))}")
    else:
        windows = tuple(window for _ in layers)

    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    sizes = [
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        len(layers),
        num_heads,
        num_kv_heads,
    ]
    if min(sizes) < 1 or num_heads % num_kv_heads:
        raise checkpoint.broken("config.json", ValueError("a size is not positive, or the heads don't divide"))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    if head_dim % 2:
        raise refuse(f"the odd head_dim {head_dim}")

    if rope["rope_type"] == "default":
        frequencies, scale = (
            1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim),
            1.0,
        )
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

    experts = None
    if kind == "qwen3_moe" and config.num_experts:
        sparse = {i for i in layers if (i + 1) % config.decoder_sparse_step == 0} - set(config.mlp_only_layers)
        experts = Experts(
            count=config.num_experts,
            per_token=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            normalise=config.norm_topk_prob,
            layers=frozenset(sparse),
        )
    has_attention_bias = kind in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=windows,
        eps=config.rms_norm_eps,
        has_qkv_bias=has_attention_bias or kind == "qwen2",
        has_output_bias=has_attention_bias,
        has_mlp_bias=kind == "llama" and config.mlp_bias,
        has_qk_norm=kind in ("qwen3", "qwen3_moe"),
        is_tied=config.tie_word_embeddings,
        experts=experts,
        rope_frequencies=frequencies,
        rope_scale=scale,
        stored_dtype=config.dtype if isinstance(config.dtype, torch.dtype) else torch.bfloat16,
    )
