"""Draftline's kernels: one folder per operation, with a torch reference, a C version and a Triton version.

Internal to Draftline. Each folder's `__init__` picks the version that fits its arguments. It imports `cuda` only
then, because only CUDA builds of torch bring Triton.
"""
