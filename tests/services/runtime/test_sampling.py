import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from draftline.runtime.sampling import _filter
from draftline_proto.v1.common_pb2 import Sampling


@pytest.mark.parametrize("may_wait", [True, False])
@pytest.mark.parametrize("top_k", [0, 1, 300, 10**6])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.999])
def test_top_p_keeps_what_transformers_keeps_in_a_real_sized_vocabulary(top_k, top_p, may_wait):
    logits = torch.randn(3, 20_000, generator=torch.Generator().manual_seed(0)).double()
    logits *= torch.tensor([[0.1], [2], [8]])
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 10**6)(None, logits))
    _filter(logits, Sampling(temperature=1, top_k=top_k, top_p=top_p), may_wait)
    assert torch.equal(logits.isfinite(), expected.isfinite())
