import pytest
import torch

from draftline_kernels.norm import rms_norm


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (3, 21), (70, 576)])
def test_matches_the_reference(variant, rows, size):
    x, weight = torch.randn(rows, size) * 30, torch.randn(size)
    x[0] = 0
    torch.testing.assert_close(rms_norm(x, weight, 1e-5, variant), rms_norm(x, weight, 1e-5, None))
