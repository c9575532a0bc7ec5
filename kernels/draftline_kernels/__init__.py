"""Draftline's kernels: one folder per operation, each with a torch reference and a C version.

Internal to Draftline. Each folder's `__init__` picks the version that fits its arguments.
"""
