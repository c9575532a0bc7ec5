class DraftlineError(Exception):
    """A failure that the user can act on. Its message is one line that names the cause and the fix.

    `code` is a gRPC status name, such as "INVALID_ARGUMENT" or "UNAVAILABLE". `retry_after_s` is set if the cause is
    load, and says when another try may succeed.
    """

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT", retry_after_s: float | None = None) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))
        self.code = code
        self.retry_after_s = retry_after_s


def brief(error: BaseException) -> str:
    """A library's error, cut down to fit into one of our messages."""
    words = " ".join(str(error).split()) or type(error).__name__
    return words.rstrip(".") if len(words) <= 240 else words[:240] + "..."
