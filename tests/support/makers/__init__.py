"""Tiny attached drafters, built, saved and run by their makers' own code.

Each has `target` and `spec`, which Draftline is given, and `draft_logits(tokens, draft)`: the logits of every slot by
the target's ids, if the slots before it hold those of `draft`. Those that `training.py` trains have `loss(batch)`.
"""
