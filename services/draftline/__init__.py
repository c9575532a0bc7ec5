"""Draftline, a speculative-decoding server. `draftline.client` is its public Python API."""

from importlib.metadata import version

__version__ = version("draftline")
