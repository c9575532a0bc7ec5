import functools

import pytest

from tests.support.makers import dflash, eagle3, mtp
from tests.support.makers.common import SLIDING

MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.5, "final_logit_softcapping": 2, "block_size": 6}

# Between them they use every format and every option.
ON_LLAMA = {
    "dflash": (dflash.ZLab, {}),
    "dflash-options": (dflash.ZLab, MIXED | {"own": SCALED | {"target_layer_ids": [0, 3, 7]}, "attention_bias": True}),
    "dflash-causal": (dflash.ZLab, {"is_causal": True, "num_hidden_layers": 1}),
    "dflash-two-way-window": (dflash.ZLab, MIXED | {"is_causal": False}),
    "dflash-speculators": (dflash.Speculators, {"is_reduced": True, "layers": MIXED}),
    "dflash-speculators-options": (
        dflash.Speculators,
        {
            "kind": "llama",
            "layers": MIXED,
            "sliding_window_non_causal": True,
            "sample_from_anchor": True,
            "aux_hidden_state_layer_ids": [0, 3, 8],
        },
    ),
    "eagle3": (eagle3.SpecForge, {}),
    "eagle3-original": (eagle3.Original, {}),
    "eagle3-options": (
        eagle3.SpecForge,
        {
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 7], "use_aux_hidden_state": True},
            "hidden_size": 48,
            "target_hidden_size": 64,
            "fc_norm": True,
        },
    ),
    "eagle3-speculators": (eagle3.Speculators, {"norm_before_residual": True, "norm_before_fc": True}),
    "eagle3-speculators-options": (
        eagle3.Speculators,
        {
            "kind": "qwen3",
            "is_reduced": False,
            "layers": MIXED | {"num_hidden_layers": 2},
            "eagle_aux_hidden_state_layer_ids": [1, 6],
            "fc_norm": True,
            "norm_output": True,
        },
    ),
}
CASES = [*ON_LLAMA, "mimo", "glm"]
FAMILIES = ["dflash", "eagle3", "mimo"]


@pytest.fixture(scope="session")
def made(zoo, tmp_path_factory):
    """Gives the saved drafter of a case."""

    @functools.cache
    def make(case):
        folder = tmp_path_factory.mktemp(case)
        if case == "glm":
            return mtp.Glm(folder, zoo).save()
        if case == "mimo":
            return mtp.Mimo(folder, zoo.model("qwen2", use_sliding_window=False, tie_word_embeddings=False)).save()
        maker, options = ON_LLAMA[case]
        return maker(folder, zoo.model(num_hidden_layers=8), **options).save()

    return make
