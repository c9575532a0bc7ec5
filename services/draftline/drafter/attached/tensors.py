"""Opens an attached drafter's tensors, and checks them against what its config asks for."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from draftline.checkpoint import Checkpoint
from draftline.drafter.attached.formats import Attached, DFlashFormat
from draftline.errors import DraftlineError
from draftline.runtime.architecture import Architecture, Shapes
from draftline.runtime.supported import unsupported
from draftline.runtime.weights import RandomWeights, StoredTensor, StoredWeights, Weights, list_tensors

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

# Copies of the target's tensors, and what only training needs.
_NOT_NEEDED = {EMBEDDING, HEAD, "d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight"}


@dataclass(frozen=True)
class Blueprint:
    """An attached drafter whose tensors are known to be in order, and not yet read."""

    architecture: Architecture
    shapes: Shapes
    weights: Weights
    target_ids: Tensor | None = None  # [outputs]: which token each of its outputs is, if it has fewer than the target


def vocabulary_shapes(attached: Attached) -> Shapes:
    config = attached.config
    return {EMBEDDING: (config.vocab_size, config.hidden_size), HEAD: (attached.num_outputs, config.hidden_size)}


def open_blueprint(
    attached: Attached,
    architecture: Architecture,
    shapes: Shapes,
    optional: Shapes,
    tensors: dict[str, StoredTensor] | None = None,  # if they have been listed already
) -> Blueprint:
    checkpoint, own = attached.checkpoint, vocabulary_shapes(attached)
    tensors = tensors or list_own_tensors(checkpoint)
    is_mapped = attached.num_outputs < architecture.vocab_size or ("d2t" in tensors and tensors["d2t"].read().any())
    if is_mapped:
        shapes = shapes | {HEAD: own[HEAD]}
    if checkpoint.is_dummy:
        random = RandomWeights(shapes, architecture.stored_dtype)
        return Blueprint(architecture, shapes, random, torch.arange(attached.num_outputs) if is_mapped else None)

    if isinstance(attached, DFlashFormat) and not attached.copies_target:
        optional = optional | own
    shapes = shapes | {name: shape for name, shape in optional.items() if name in tensors}
    weights = StoredWeights(checkpoint, tensors, shapes)
    if unknown := [name for name in weights.unused if name not in _NOT_NEEDED]:
        raise unsupported(checkpoint, f"the tensor {unknown[0]}")
    return Blueprint(architecture, shapes, weights, _target_ids(attached, tensors) if is_mapped else None)


def list_own_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Empty with random weights."""
    tensors = {} if checkpoint.is_dummy else _list_any_tensors(checkpoint)
    if "midlayer.hidden_norm.weight" in tensors:
        return {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    return tensors


def _target_ids(attached: Attached, tensors: dict[str, StoredTensor]) -> Tensor:
    offsets = tensors.get("d2t")
    if offsets and offsets.shape == (attached.num_outputs,):
        ids = torch.arange(attached.num_outputs) + offsets.read().long()
        if ids.min() >= 0 and ids.max() < attached.config.vocab_size and len(ids.unique()) == len(ids):
            return ids
    raise attached.checkpoint.broken("the tensor d2t", ValueError("it doesn't map each output to a token of its own"))


def _list_any_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    try:
        checkpoint.weight_files()
    except DraftlineError:
        if path := checkpoint.pickled_weights():
            return _list_pickled(checkpoint, path)
        raise
    return list_tensors(checkpoint)


def _list_pickled(checkpoint: Checkpoint, path: Path) -> dict[str, StoredTensor]:
    try:
        # With weights_only, a file that holds anything but tensors and plain data is refused, and not run.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {
            str(name): StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.contiguous)
            for name, tensor in tensors.items()
        }
    except Exception as error:  # unpickling fails in many ways, and torch's advice is to allow the file's code
        raise checkpoint.broken(path.name, ValueError("it is cut off, or holds more than tensors")) from error
