"""Clients for a Draftline server's gRPC API.

with Client("127.0.0.1:50051") as client:
    for piece in client.stream(messages=[{"role": "user", "content": "Why is the sky blue?"}]):
        print(piece.text, end="")
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict, Unpack

import grpc

from draftline.errors import DraftlineError, brief
from draftline.transport import FROM_GATEWAY, MAX_MESSAGE_BYTES, channel_options
from draftline_proto.v1 import common_pb2, generation_pb2, generation_pb2_grpc

__all__ = ["AsyncClient", "Client", "Completion", "DraftlineError", "Logprob", "ModelInfo", "Options"]

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_ADVICE = {  # for failures that gRPC itself reports
    "DEADLINE_EXCEEDED": "Raise timeout_s, or lower max_tokens.",
    "RESOURCE_EXHAUSTED": f"Keep a request under {MAX_MESSAGE_BYTES >> 20} MiB.",
}
_FINISH_REASONS: dict[int, Literal["stop", "length"]] = {
    common_pb2.FINISH_REASON_STOP: "stop",
    common_pb2.FINISH_REASON_LENGTH: "length",
}


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. None is the same as leaving one out."""

    messages: Sequence[Mapping[str, str]] | None  # each with "role" and "content", in place of a prompt
    model: str | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None  # greedy if left out
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    timeout_s: float | None


@dataclass(frozen=True, kw_only=True)
class Logprob:
    logprob: float  # of the token that was picked
    top: dict[int, float]  # token id to log probability, best first


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole completion, or a piece of a stream. In a piece, the counts are the totals so far."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: Literal["stop", "length"] | None  # None until the last piece
    num_prompt_tokens: int
    num_output_tokens: int
    num_steps: int
    num_kept: int
    num_accepted: int
    seed: int
    request_id: str


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    max_model_len: int
    vocab_size: int
    has_chat_template: bool


class Client:
    """Safe to share between threads. Failed calls raise DraftlineError."""

    def __init__(self, address: str = _DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, channel_options(address))
        self._stub: Any = generation_pb2_grpc.GenerationStub(self._channel)

    def generate(self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]) -> Completion:
        """Continues `prompt`, which is text or token ids, or answers `messages` through the chat template."""
        with _translating(self._address):
            return _completion(self._stub.Generate(_request(prompt, options), timeout=_timeout(options)))

    def stream(self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]) -> Generator[Completion]:
        """As `generate`, in pieces. Closing the generator cancels the request."""
        call = self._stub.GenerateStream(_request(prompt, options), timeout=_timeout(options))
        try:
            with _translating(self._address):
                yield from map(_completion, call)
        finally:
            call.cancel()

    def model_info(self, *, timeout_s: float | None = None) -> ModelInfo:
        with _translating(self._address):
            return _model_info(self._stub.GetModel(generation_pb2.GetModelRequest(), timeout=timeout_s))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """As Client, for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str = _DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, channel_options(address))
        self._stub: Any = generation_pb2_grpc.GenerationStub(self._channel)

    async def generate(self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]) -> Completion:
        with _translating(self._address):
            return _completion(await self._stub.Generate(_request(prompt, options), timeout=_timeout(options)))

    async def stream(
        self, prompt: str | Sequence[int] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion]:
        call = self._stub.GenerateStream(_request(prompt, options), timeout=_timeout(options))
        try:
            with _translating(self._address):
                async for response in call:
                    yield _completion(response)
        finally:
            call.cancel()

    async def model_info(self, *, timeout_s: float | None = None) -> ModelInfo:
        with _translating(self._address):
            return _model_info(await self._stub.GetModel(generation_pb2.GetModelRequest(), timeout=timeout_s))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@contextlib.contextmanager
def _translating(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, message = error.code().name, error.details() or ""
        metadata: Any = error.trailing_metadata() or ()
        if not any(key == FROM_GATEWAY for key, _ in metadata):
            advice = _ADVICE.get(code, "Check the address, and that the server runs and isn't stopping.")
            message = f"The call to the server at {address} failed: {message.rstrip('.')}. {advice}"
        raise DraftlineError(message, code) from None


def _timeout(options: Options) -> float | None:
    """gRPC's clock overflows on a far deadline, and takes it for one that has passed."""
    timeout_s = options.get("timeout_s")
    return None if timeout_s is None or timeout_s > 1e8 else timeout_s


def _request(prompt: str | Sequence[int] | None, options: Options) -> generation_pb2.GenerateRequest:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown options: {', '.join(sorted(unknown))}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    fields.pop("timeout_s", None)
    messages = fields.pop("messages", None)
    if isinstance(prompt, bytes | bytearray):  # which would pass for token ids
        raise TypeError("The prompt must be text or token ids. Decode the bytes first.")
    if (prompt is None) == (messages is None):
        raise DraftlineError("Give either a prompt or messages.")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    elif prompt is not None:
        fields["prompt_token_ids"] = {"ids": prompt}
    else:
        fields["chat"] = {"messages": messages}

    request = generation_pb2.GenerateRequest()
    for name, value in fields.items():  # one by one, so that an error can name its option
        is_sampling = name in common_pb2.Sampling.DESCRIPTOR.fields_by_name
        part: dict[str, Any] = {"sampling": {name: value}} if is_sampling else {name: value}
        try:
            request.MergeFrom(generation_pb2.GenerateRequest(**part))
        except (TypeError, ValueError) as error:
            if name == "chat":
                raise DraftlineError('messages is invalid. Give each a "role" and a "content", as strings.') from None
            raise DraftlineError(f"{name} is invalid: {brief(error)}. Check its type and range.") from None
    return request


def _completion(response: generation_pb2.GenerateResponse) -> Completion:
    return Completion(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[
            Logprob(logprob=each.logprob, top=dict(zip(each.top_token_ids, each.top_logprobs, strict=True)))
            for each in response.logprobs
        ],
        finish_reason=_FINISH_REASONS.get(response.finish_reason),
        num_prompt_tokens=response.usage.num_prompt_tokens,
        num_output_tokens=response.usage.num_output_tokens,
        num_steps=response.usage.num_steps,
        num_kept=response.usage.num_kept,
        num_accepted=response.usage.num_accepted,
        seed=response.seed,
        request_id=response.request_id,
    )


def _model_info(model: generation_pb2.Model) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        max_model_len=model.max_model_len,
        vocab_size=model.vocab_size,
        has_chat_template=model.has_chat_template,
    )
