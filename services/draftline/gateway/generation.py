"""Generation, apart from the protocol that carries it."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from draftline.errors import DraftlineError
from draftline.gateway.relay import Relay
from draftline.gateway.text import Detokenizer, StopStrings
from draftline.gateway.tokenizer import Tokenizer
from draftline.gateway.validation import prepare
from draftline_proto.v1.common_pb2 import FINISH_REASON_STOP
from draftline_proto.v1.generation_pb2 import GenerateRequest, GenerateResponse, Model, Usage
from draftline_proto.v1.queue_pb2 import Update


class Gateway:
    def __init__(self, name: str, tokenizer: Tokenizer, max_model_len: int, relay: Relay) -> None:
        self.model = Model(
            name=name,
            max_model_len=max_model_len,
            vocab_size=tokenizer.vocab_size,
            has_chat_template=tokenizer.has_chat_template,
        )
        self._tokenizer = tokenizer
        self._relay = relay
        # Off the event loop, so that a long prompt holds up no stream. One thread keeps the order of arrival.
        self._tokenizing = ThreadPoolExecutor(1, "tokenize")

    async def stream(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse]:
        """Closing the generator cancels the request."""
        if request.model and request.model != self.model.name:
            raise DraftlineError(
                f"Model {request.model[:200]!r} is not served here. Ask for {self.model.name!r}.", "NOT_FOUND"
            )
        queued = await asyncio.wrap_future(
            self._tokenizing.submit(prepare, request, self._tokenizer, self.model.max_model_len)
        )
        # A plain prompt is continued, so its first word may need a space. A chat's reply starts afresh.
        context = [] if request.HasField("chat") else queued.token_ids
        detokenizer, stops = Detokenizer(self._tokenizer, context), StopStrings(request.stop)
        request_id, usage = uuid.uuid4().hex, Usage(num_prompt_tokens=queued.num_prompt_tokens)

        async with aclosing(self._relay.updates(queued)) as updates:
            async for update in updates:
                text, count = _read(update, detokenizer, stops)
                usage.num_output_tokens += count
                usage.num_steps += bool(count)
                usage.num_kept += update.num_kept
                usage.num_accepted += min(update.num_accepted, count)
                response = GenerateResponse(
                    request_id=request_id,
                    text=text,
                    token_ids=update.token_ids[:count],
                    logprobs=update.logprobs[:count],
                    finish_reason=FINISH_REASON_STOP if stops.is_stopped else update.finish_reason,
                    usage=usage,
                    seed=queued.sampling.seed,
                )
                if response.finish_reason:
                    break
                yield response
        yield response  # after the work is cancelled: a client may be slow to take it

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        whole, texts = GenerateResponse(), []
        async with aclosing(self.stream(request)) as responses:
            async for response in responses:
                whole.MergeFrom(response)
                texts.append(response.text)
        whole.text = "".join(texts)
        return whole


def _read(update: Update, detokenizer: Detokenizer, stops: StopStrings) -> tuple[str, int]:
    """The text to send, and how many of the tokens count. They are read one at a time, as without drafts."""
    has_stop_token = update.finish_reason == FINISH_REASON_STOP
    text = ""
    for count, token in enumerate(update.token_ids[:-1] if has_stop_token else update.token_ids, 1):
        text += stops.add(detokenizer.add(token))
        if stops.is_stopped:
            return text, count
    if update.finish_reason:
        text += stops.add(detokenizer.flush()) + stops.flush()
    return text, len(update.token_ids)
