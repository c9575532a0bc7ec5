import importlib.util
import os
import sys

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm"):
        if not importlib.util.find_spec("vllm"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("vLLM is missing. Run `make test-vllm`.")
        # vLLM starts a process to inspect each architecture, unless it has cached the answer.
        os.environ.setdefault("VLLM_CACHE_ROOT", f"{sys.prefix}/cache")
