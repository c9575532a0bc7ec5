"""Cost tables: their format, what they predict, and the profiler that measures them."""
