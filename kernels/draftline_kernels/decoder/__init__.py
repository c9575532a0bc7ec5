"""Dense decoder layers in one call to C, where Python would take a quarter of a small model's time.

It runs the other kernels in turn, and so gives the very bits that calling each does.
"""

from draftline_kernels.decoder.cpu import DenseLayer, Stack

__all__ = ["DenseLayer", "Stack"]
