import os

import pytest
import torch

from draftline_kernels import native


@pytest.fixture(params=native.variants() or [None], ids=lambda variant: variant and variant.name)
def variant(request):
    """Each that this CPU runs. The portable ones cover every width on any CPU."""
    if request.param is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install a C compiler, then install Draftline again.")
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
