"""`make gpu-check`, and the tests that stand in for it where there is no GPU. docs/gpu.md describes both."""
