"""Checks a request and turns it into tokens, so that nothing past the gateway meets a bad one."""

import secrets
from collections.abc import Iterable

from draftline.errors import DraftlineError
from draftline.gateway.tokenizer import Tokenizer
from draftline_proto.v1.common_pb2 import Sampling
from draftline_proto.v1.generation_pb2 import GenerateRequest
from draftline_proto.v1.queue_pb2 import QueuedRequest

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_BIASES = 1024  # they are applied in every step, which the whole batch waits for

_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logprobs": (0, 20),
}


def prepare(request: GenerateRequest, tokenizer: Tokenizer, max_model_len: int) -> QueuedRequest:
    _check_sampling(request.sampling, tokenizer.vocab_size)
    _check_ids("stop_token_ids", request.stop_token_ids, tokenizer.vocab_size)
    has_limit = request.HasField("max_tokens")
    if has_limit and request.max_tokens < 1:
        raise DraftlineError(f"max_tokens is {request.max_tokens}. It must be at least 1.")
    if len(request.stop) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_CHARS for stop in request.stop):
        raise DraftlineError(
            f"stop may hold up to {MAX_STOP_STRINGS} strings, each of 1 to {MAX_STOP_CHARS} characters."
        )

    token_ids = _tokenize(request, tokenizer, max_model_len)
    queued = QueuedRequest(
        token_ids=token_ids,
        num_prompt_tokens=len(token_ids),
        sampling=request.sampling,
        max_length=min(max_model_len, len(token_ids) + request.max_tokens) if has_limit else max_model_len,
        is_open_ended=not has_limit,
        stop_token_ids={*request.stop_token_ids, *(() if request.ignore_eos else tokenizer.eos_token_ids)},
    )
    if not queued.sampling.HasField("seed"):
        queued.sampling.seed = secrets.randbits(63)
    return queued


def _tokenize(request: GenerateRequest, tokenizer: Tokenizer, max_model_len: int) -> list[int]:
    def too_long(size: str) -> DraftlineError:
        return DraftlineError(
            f"Prompt has {size} but the limit is {max_model_len} tokens, output included. "
            "Shorten it, or raise --max-model-len if that is below the model's own limit."
        )

    kind = request.WhichOneof("input")
    messages = request.chat.messages
    num_chars = len(request.prompt) + sum(len(message.content) for message in messages)
    if not num_chars and not request.prompt_token_ids.ids:
        raise DraftlineError("Prompt is empty. Give some text, messages or token ids.")
    # Tokenizing megabytes takes seconds, so what can't possibly fit is refused before.
    if num_chars + sum(len(message.role) for message in messages) > max_model_len * tokenizer.max_token_chars:
        raise too_long(f"{num_chars} characters")
    if len(messages) > max_model_len:
        raise too_long(f"{len(messages)} messages")
    if not all(message.role for message in messages):
        raise DraftlineError('A message has no role. Give each one, such as "user".')

    if kind == "prompt":
        token_ids = tokenizer.encode(request.prompt)
    elif kind == "chat":
        token_ids = tokenizer.encode_chat(request.chat)
    else:
        token_ids = list(request.prompt_token_ids.ids)
    if not token_ids:
        raise DraftlineError("Prompt is empty once tokenized. Give some text.")
    if len(token_ids) >= max_model_len:
        raise too_long(f"{len(token_ids)} tokens")
    _check_ids("Prompt", token_ids, tokenizer.vocab_size)
    return token_ids


def _check_sampling(sampling: Sampling, vocab_size: int) -> None:
    # Written so that NaN fails each comparison.
    for field, value in sampling.ListFields():
        if (bounds := _RANGES.get(field.name)) and not bounds[0] <= value <= bounds[1]:
            raise DraftlineError(f"{field.name} is {value}. It must be from {bounds[0]} to {bounds[1]}.")
    if sampling.HasField("top_p") and not 0 < sampling.top_p <= 1:
        raise DraftlineError(f"top_p is {sampling.top_p}. It must be above 0 and at most 1.")
    if len(sampling.logit_bias) > MAX_BIASES:
        raise DraftlineError(f"logit_bias has {len(sampling.logit_bias)} entries. Give at most {MAX_BIASES}.")
    _check_ids("logit_bias", sampling.logit_bias, vocab_size)
    for token_id, bias in sampling.logit_bias.items():
        if not -100 <= bias <= 100:
            raise DraftlineError(f"logit_bias for token {token_id} is {bias}. It must be from -100 to 100.")


def _check_ids(where: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise DraftlineError(f"{where} has the token id {token_id}. Ids must be from 0 to {vocab_size - 1}.")
