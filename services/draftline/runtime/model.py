"""The packed forward pass: the rows of all sequences end to end, with no padding.

The supported architectures are one decoder with options. It is written here, and not taken from
transformers, because a small drafter's step there is mostly the overhead of its many small operations.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from draftline.runtime.architecture import Architecture, Experts
from draftline.runtime.backend import Backend
from draftline.runtime.weights import Weights
from draftline_kernels.attention import attend
from draftline_kernels.matmul import Linear, linear
from draftline_kernels.norm import rms_norm
from draftline_kernels.paging import LayerCache, Layout, Span
from draftline_kernels.rotary import rotate_and_store


class Tap(Protocol):
    """Reads hidden states in passing."""

    @property
    def state_ids(self) -> Sequence[int]:
        """State i is the input of layer i. The one past the last layer is the input of the head, already normed."""

    def read(self, states: list[Tensor], layout: Layout) -> None:
        """Each is [rows, hidden]."""


class _Builder:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        self._weights = weights
        self._backend = backend

    def vector(self, name: str) -> Tensor:
        tensor = self._weights.get(name)
        assert tensor is not None, name
        return tensor.to(self._backend.device, self._backend.dtype, copy=True)

    def matrix(self, name: str) -> Tensor | None:
        tensor = self._weights.get(f"{name}.weight")
        return None if tensor is None else tensor.to(self._backend.device, self._backend.weight_dtype(tensor.dtype))

    def linear(self, *names: str, gated: bool = False) -> Linear:
        weights = [matrix for name in names if (matrix := self.matrix(name)) is not None]
        has_bias = self._weights.get(f"{names[0]}.bias") is not None
        bias = torch.cat([self.vector(f"{name}.bias") for name in names]) if has_bias else None
        return linear(weights, bias, self._backend.variant, gated=gated, quantize=self._backend.quantize)


class _Mlp:
    def __init__(self, build: _Builder, name: str) -> None:
        self._gate_up = build.linear(f"{name}.gate_proj", f"{name}.up_proj", gated=True)
        self._down = build.linear(f"{name}.down_proj")

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x), residual)


class _MixtureOfExperts:
    def __init__(self, build: _Builder, name: str, experts: Experts) -> None:
        self._options = experts
        self._router = build.linear(f"{name}.gate")
        self._experts = [_Mlp(build, f"{name}.experts.{index}") for index in range(experts.count)]

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        per_token = self._options.per_token
        scores = self._router(x).to(torch.promote_types(x.dtype, torch.float32))
        shares, chosen = scores.softmax(dim=1).topk(per_token, dim=1)
        if self._options.normalise:
            shares = shares / shares.sum(dim=1, keepdim=True)

        order = chosen.flatten().argsort()  # brings each expert's rows together
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        inputs = x[order // per_token].split(counts)
        outputs = x.new_empty(len(order), x.shape[1])
        outputs[order] = torch.cat(
            [expert(rows, None) for expert, rows, count in zip(self._experts, inputs, counts, strict=True) if count]
        )
        return residual + (outputs.view(len(x), per_token, -1) * shares.to(x.dtype)[..., None]).sum(dim=1)


class _Layer:
    def __init__(self, build: _Builder, architecture: Architecture, index: int) -> None:
        name = f"model.layers.{index}"
        self.window = architecture.windows[index]
        self.attention_norm = build.vector(f"{name}.input_layernorm.weight")
        self.qkv = build.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.qk_norms = (
            (build.vector(f"{name}.self_attn.q_norm.weight"), build.vector(f"{name}.self_attn.k_norm.weight"))
            if architecture.has_qk_norm
            else None
        )
        self.output = build.linear(f"{name}.self_attn.o_proj")
        self.mlp_norm = build.vector(f"{name}.post_attention_layernorm.weight")
        experts = architecture.experts
        self.mlp = (
            _MixtureOfExperts(build, f"{name}.mlp", experts)
            if experts and index in experts.layers
            else _Mlp(build, f"{name}.mlp")
        )


class Model:
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        build = _Builder(weights, backend)
        # The largest tensors come first, while their passing copies add least to the peak of memory.
        embedding, head = build.matrix("model.embed_tokens"), build.matrix("lm_head")
        assert embedding is not None
        if head is None or torch.equal(head, embedding):
            self.head = self._embedding = linear([embedding], None, backend.variant, quantize=backend.quantize)
        else:
            self.head = linear([head], None, backend.variant, quantize=backend.quantize)
            self._embedding = linear([embedding], None, None)
        del embedding, head
        self._layers = [_Layer(build, architecture, index) for index in range(architecture.num_layers)]
        self._norm = build.vector("model.norm.weight")
        self._frequencies = architecture.rope_frequencies.to(backend.device)

    @torch.inference_mode()
    def forward(
        self,
        token_ids: Sequence[int],  # [rows]
        spans: Sequence[Span],
        caches: Sequence[LayerCache],
        wanted_rows: Sequence[int],  # those whose logits are needed, ascending
        taps: Sequence[Tap] = (),
    ) -> Tensor:  # [wanted rows, vocab]
        device, dtype, variant = self.backend.device, self.backend.dtype, self.backend.variant
        eps, rope_scale = self.architecture.eps, self.architecture.rope_scale
        layout = Layout(spans, device)
        turns = layout.positions[:, None].float() * self._frequencies  # in float32, as the models were trained
        angles = (turns.cos() * rope_scale).to(dtype), (turns.sin() * rope_scale).to(dtype)

        x = self._embedding.lookup(torch.tensor(token_ids, device=device)).to(dtype).contiguous()
        tapped = {state_id for tap in taps for state_id in tap.state_ids}
        num_layers, states = len(self._layers), {}
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            if index in tapped:
                states[index] = x
            qkv = layer.qkv(rms_norm(x, layer.attention_norm, eps, variant))
            rotate_and_store(qkv, cache, layout, angles, layer.qk_norms, eps, variant)
            # Past the last layer's keys and values, only the wanted rows matter.
            narrows = index == num_layers - 1 and num_layers not in tapped and len(wanted_rows) < len(x)
            if narrows and not wanted_rows:
                break
            mixed = attend(qkv, cache, layout, layer.window, variant)
            if narrows:
                x, mixed = x[list(wanted_rows)], mixed[list(wanted_rows)]
            x = layer.output(mixed, x)
            x = layer.mlp(rms_norm(x, layer.mlp_norm, eps, variant), x)
        x = states[num_layers] = rms_norm(x, self._norm, eps, variant)
        for tap in taps:
            tap.read([states[state_id] for state_id in tap.state_ids], layout)
        if not wanted_rows:
            return x.new_empty(0, self.architecture.vocab_size)
        return self.head(x if len(x) == len(wanted_rows) else x[list(wanted_rows)])
