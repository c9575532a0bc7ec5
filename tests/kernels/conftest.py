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


@pytest.fixture(autouse=True)
def _two_threads():
    """Whatever OMP_NUM_THREADS says, so that the sharing of work is tested."""
    before = torch.get_num_threads()
    native.set_threads(2)
    yield
    native.set_threads(before)
