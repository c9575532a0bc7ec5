"""Builds the two services that hold models. torch is imported only once a model is really wanted."""

import functools
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from draftline.checkpoint import Checkpoint
from draftline.cli.settings import Settings
from draftline.costs.cache import cached_table_json
from draftline.costs.profiler import WARM_UP, profile_drafter, profile_verifier
from draftline.costs.table import Table
from draftline.drafter import suffix
from draftline.drafter.family import Family
from draftline.drafter.service import DrafterService
from draftline.drafter.timer import FamilyTimer
from draftline.drafter.vocabulary import shared_vocab_size
from draftline.errors import DraftlineError
from draftline.runtime.supported import check_supported
from draftline.verifier.engine import Engine
from draftline.verifier.service import VerifierService
from draftline.verifier.timer import EngineTimer

if TYPE_CHECKING:
    from draftline.runtime.loading import LoadedModel

log = logging.getLogger(__name__)

# Of the memory that is free once the weights are loaded. On a CPU, only the blocks in use are resident.
_VERIFIER_MEMORY_SHARE = 0.6
_DRAFTER_MEMORY_SHARE = 0.2

DraftModels = dict[str, Checkpoint | None]  # by --draft; None is the suffix drafter


def find_model(name: str, is_dummy: bool = False, revision: str | None = None) -> Checkpoint:
    checkpoint = Checkpoint.find(name, is_dummy, revision)
    check_supported(checkpoint)
    return checkpoint


def find_target(settings: Settings) -> Checkpoint:
    if settings.engine_arg:
        key = settings.engine_arg[0].partition("=")[0]
        raise DraftlineError(f"The torch engine has no argument {key!r}: it takes none. Remove --engine-arg.")
    return find_model(settings.model, settings.load_format == "dummy", settings.revision)


def find_drafts(target: Checkpoint, specs: list[str]) -> DraftModels:
    """Refuses a misfit before any weights are loaded."""
    if "mtp" in specs:
        raise DraftlineError("--draft mtp is not supported. Use suffix or a draft model.")
    drafts = {spec: None if spec == suffix.NAME else find_model(spec, target.is_dummy) for spec in specs}
    for draft in filter(None, drafts.values()):
        shared_vocab_size(target, draft)
    return drafts


def _load(checkpoint: Checkpoint, settings: Settings, memory_share: float, may_quantize: bool = False) -> "LoadedModel":
    from draftline.runtime.loading import LoadOptions, load_model

    options = LoadOptions(
        device=settings.device,
        dtype=settings.dtype,
        max_model_len=settings.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        kv_cache_tokens=settings.kv_cache_tokens,
        has_prefix_cache=not settings.no_prefix_cache,
        may_quantize=may_quantize,
    )
    return load_model(checkpoint, options, memory_share)


def load_engine(target: Checkpoint, settings: Settings) -> Engine:
    from draftline.verifier.torch_engine import TorchEngine

    return TorchEngine(_load(target, settings, _VERIFIER_MEMORY_SHARE))


def load_family(target: Checkpoint, draft: Checkpoint | None, settings: Settings) -> Family:
    if draft is None:
        return suffix.SuffixDrafter()
    from draftline.drafter.draft_model import DraftModel

    max_model_len = min(draft.context_limit(None), target.context_limit(settings.max_model_len))
    # A model that drafts for itself is a check of the machinery, in which every draft should be accepted.
    may_quantize = draft.revision != target.revision
    loaded = _load(draft, replace(settings, max_model_len=max_model_len), _DRAFTER_MEMORY_SHARE, may_quantize)
    return DraftModel(loaded, shared_vocab_size(target, draft))


def build_verifier(target: Checkpoint, settings: Settings) -> VerifierService:
    engine = load_engine(target, settings)
    info = engine.info()

    def measure() -> Table:
        log.info("Timing a few steps. Later starts skip this.")
        return profile_verifier(EngineTimer(engine), WARM_UP)

    max_length = min(info.max_model_len, info.kv_cache_tokens, WARM_UP.long_tokens)
    return VerifierService(engine, cached_table_json("verify", info.identity, max_length, measure))


def build_drafter(target: Checkpoint, drafts: DraftModels, settings: Settings) -> DrafterService:
    def warmed_up(family: Family) -> tuple[Family, str]:
        spec = family.spec()
        max_length = min(spec.max_model_len, WARM_UP.long_tokens)
        with FamilyTimer(family) as timer:
            measure = functools.partial(profile_drafter, timer, WARM_UP)
            return family, cached_table_json("draft", spec.identity, max_length, measure)

    families = [warmed_up(load_family(target, draft, settings)) for draft in drafts.values()]
    return DrafterService(families, target.revision)
