"""Turns a request's input into token ids, with the model's own tokenizer and chat template."""

from jinja2 import TemplateSyntaxError

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError, brief
from draftline_proto.v1.generation_pb2 import Chat, ChatMessage


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer = checkpoint.tokenizer
        vocab = tokenizer.get_vocab()
        special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        # Models pad their tables past the tokenizer's ids. Those ids, like special tokens, have no text.
        self._text_ids = frozenset(vocab.values()) - special - set(tokenizer.all_special_ids)
        self.max_token_chars: int = max(map(len, vocab))
        self.vocab_size: int = checkpoint.config.vocab_size
        self.has_chat_template = bool(tokenizer.chat_template)
        try:
            self.encode_chat(Chat(messages=[ChatMessage(role="user", content="?")]))
        except DraftlineError as error:  # which may also be the template's right answer to this one conversation
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise checkpoint.broken("the chat template", error.__cause__) from error

        listed = checkpoint.read_json("generation_config.json").get("eos_token_id")
        sources = [tokenizer.eos_token_id, listed, checkpoint.read_json("config.json").get("eos_token_id")]
        ids = {id_ for source in sources for id_ in (source if isinstance(source, list) else [source])}
        self.eos_token_ids: list[int] = sorted(id_ for id_ in ids if isinstance(id_, int) and id_ >= 0)

    def encode(self, text: str) -> list[int]:
        """Adds the tokenizer's special tokens, but no second BOS to a text that begins with one."""
        bos = self._tokenizer.bos_token
        return self._encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, chat: Chat) -> list[int]:
        if not self.has_chat_template:
            raise DraftlineError("This model has no chat template. Send a plain prompt and not messages.")
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and can fail in any way
            raise DraftlineError(
                f"The model's chat template refused the messages: {brief(error)}. Check their roles and order."
            ) from error
        return self._encode(text, add_special_tokens=False)  # the template has placed them

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def has_text(self, token_id: int) -> bool:
        return token_id in self._text_ids

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
