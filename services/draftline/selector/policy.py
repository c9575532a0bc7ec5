from dataclasses import dataclass

from draftline.errors import DraftlineError

MAX_FIXED_DEPTH = 32
DEFAULT_MAX_STEP_SLOWDOWN = 3.0


@dataclass(frozen=True)
class Policy:
    name: str  # adaptive, dcut, tile, fixed or off
    depth: int = 0  # of `fixed`

    @classmethod
    def parse(cls, text: str) -> "Policy":
        name, colon, depth = text.partition(":")
        if not colon and name in ("adaptive", "dcut", "tile", "off"):
            return cls(name)
        if name == "fixed" and depth.isdecimal() and len(depth) < 4 and 1 <= int(depth) <= MAX_FIXED_DEPTH:
            return cls(name, int(depth))
        raise DraftlineError(
            f"Policy {text!r} is unknown. Use adaptive, dcut, tile, off, or fixed:N with N from 1 to {MAX_FIXED_DEPTH}."
        )

    def __str__(self) -> str:
        return f"fixed:{self.depth}" if self.name == "fixed" else self.name
