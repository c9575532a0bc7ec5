"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from draftline.gateway.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 8


class Detokenizer:
    """Decodes a short window, so that a token costs the same however long the text is.

    A token's text depends on what precedes it: decoders drop a leading space at the start, and a
    character can span tokens. So the window begins with text that was already given out.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if tokenizer.has_text(token)]
        while self._window and tokenizer.decode(self._window).startswith(_UNFINISHED):
            del self._window[0]  # it was cut inside a character
        self._num_old = len(self._window)
        self._num_given = len(tokenizer.decode(self._window).rstrip(_UNFINISHED))  # characters
        self._held = ""

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        if not self._tokenizer.has_text(token_id):
            return ""
        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        new = whole[self._num_given :]
        self._num_given += len(new)
        self._held = text[self._num_given :]
        if whole == text:
            del self._window[: self._num_old]
            self._num_old = len(self._window)
            self._num_given = len(self._tokenizer.decode(self._window))
        return new

    def flush(self) -> str:
        """Bytes that never became a character, as the whole decode would show them."""
        return self._held


class StopStrings:
    """Lets text through once it can no longer be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.is_stopped = False

    def add(self, text: str) -> str:
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.is_stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        start = next(starts, len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        return self._held
