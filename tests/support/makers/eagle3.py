import json
from pathlib import Path

import torch
from transformers import AutoConfig

from tests.support.makers import packages
from tests.support.makers.common import KEPT_IDS, LAYERS, Drafter, cross_entropy
from tests.support.models import randomise


class _Eagle3(Drafter):
    """`_steps(tokens, count)` is the teacher-forced pass of training: at step j, row t predicts token t + 2 + j."""

    def _features(self, tokens, state_ids):
        states, count = self.states(tokens[:, :-1]), self.verifier.config.num_hidden_layers
        return torch.cat([states[id_] for id_ in state_ids or (2, count // 2, count - 3)], dim=2)

    def draft_logits(self, tokens, draft):
        steps = self._steps(torch.tensor([tokens + draft]), len(draft))
        return torch.stack([logits[0, len(tokens) - 2] for logits in steps])

    def loss(self, batch):
        steps = enumerate(self._steps(batch, 3))
        return sum(cross_entropy(logits[:, 1 : -1 - step], batch[:, 3 + step :]) for step, logits in steps)


class Speculators(_Eagle3):
    def __init__(self, folder, target, kind="llama", is_reduced=True, layers=None, **options):
        super().__init__(folder, target, torch.float64)
        self.build_speculator("Eagle3", AutoConfig.for_model(kind, **LAYERS | (layers or {})), is_reduced, options)

    def _steps(self, tokens, count):
        steps, ids = [], tokens[:, 1:]
        with self.model.lm_head.register_forward_hook(lambda _, args, logits: steps.append(logits)):
            self.model(self._features(tokens, self.model.target_layer_ids), ids, ids * 0, ttt_steps=count)
        return [self.by_target_id(logits) for logits in steps]


class Flattened(Speculators):
    """The layers that only speculators can build, saved with a flat config such as the other makers write."""

    def __init__(self, folder, target, config, **options):
        super().__init__(folder, target, **options)
        self._config = LAYERS | {"model_type": "llama", "draft_vocab_size": len(KEPT_IDS)} | config

    def save(self):
        super().save()
        Path(self.spec, "config.json").write_text(json.dumps(self._config))
        return self


class SpecForge(_Eagle3):
    def __init__(self, folder, target, kind="llama", **layers):
        super().__init__(folder, target, torch.float32)  # its masks overflow in float64
        config = AutoConfig.for_model(kind, draft_vocab_size=len(KEPT_IDS), pretraining_tp=1, **LAYERS | layers)
        package = packages.load("specforge.modeling.draft.llama3_eagle")
        self.model = randomise(package.LlamaForCausalLMEagle3(config)).eval()
        self.reduce_vocabulary()
        # SpecForge captures the outputs of these layers.
        ids = layers.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids", [])
        self._state_ids = [id_ + 1 for id_ in ids]

    @torch.compiler.set_stance("force_eager")
    def _steps(self, tokens, count):
        model, ids, cache, steps = self.model, tokens[:, 1:], [[], []], []
        hidden = model.project_hidden_states(self._features(tokens, self._state_ids))
        mask = model.prepare_decoder_attention_mask(torch.ones_like(ids), hidden, *ids.shape, 0)
        for step in range(count):
            embedded = model.embed_input_ids(ids.roll(-step, dims=1))
            hidden = model.backbone(embedded, hidden, cache, mask, torch.arange(ids.shape[1])[None])
            steps.append(self.by_target_id(model.compute_logits(hidden)))
        return steps


class LaterSpecForge(SpecForge):
    """After 0.2.0, SpecForge feeds the normed state back under norm_output. This wires its model in that way."""

    def __init__(self, folder, target, **layers):
        super().__init__(folder, target, **layers)
        self.model.norm_output = False  # or the head would norm it again
        self.model.midlayer.register_forward_hook(lambda _, args, output: self.model.norm(output))


class Original(SpecForge):
    """The first EAGLE-3 checkpoints: the same tensors, but pickled, without an embedding, and called a Llama."""

    def __init__(self, folder, target):
        super().__init__(folder, target, rope_parameters=None)
        self.model.embed_tokens = self.verifier.model.embed_tokens

    def save(self):
        sizes = {key: value for key, value in LAYERS.items() if key not in ("rope_parameters", "head_dim")}
        config = sizes | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        Path(self.spec, "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(KEPT_IDS)}))
        tensors = {name: tensor for name, tensor in self.model.state_dict().items() if "embed_tokens" not in name}
        torch.save(tensors, Path(self.spec, "pytorch_model.bin"))
        return self
