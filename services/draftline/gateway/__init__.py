"""The gateway: the public API, and all that concerns text."""
