"""Copies between host and device. While the host waits for one, it can't queue the device's next work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def stage(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """In host memory that the device can read without the host's waiting. torch keeps it until that is done."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return stage(values, device, dtype).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Any]:
    """Each as a list, all in one copy."""
    if len(tensors) < 2:
        return [tensor.tolist() for tensor in tensors]
    joined = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu().numpy()  # exact for ids too
    lists, end = [], 0
    for tensor in tensors:
        part = joined[end : (end := end + tensor.numel())].reshape(tensor.shape)
        lists.append((part if tensor.is_floating_point() else part.astype(int)).tolist())
    return lists
