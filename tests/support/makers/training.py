"""Trains a tiny target to count through the alphabet in strides, and drafters to foretell it.

One letter doesn't tell the stride, so a drafter has to learn it from the target's states.
"""

import shutil

import torch
from transformers import AutoModelForCausalLM

from tests.support import tokenizers
from tests.support.makers.common import cross_entropy

NUM_LETTERS, STRIDES = 12, (1, 2, 5)
FIRST_ID = len(tokenizers.SPECIALS) + 2


def counting(first, stride, length):
    return [FIRST_ID + (first + stride * index) % NUM_LETTERS for index in range(length)]


def train(parameters, loss, num_steps):
    generator = torch.Generator().manual_seed(0)
    texts = torch.tensor([counting(first, stride, 20) for first in range(NUM_LETTERS) for stride in STRIDES])
    optimizer = torch.optim.Adam(parameters, lr=4e-3)
    for _ in range(num_steps):
        optimizer.zero_grad()
        loss(texts[torch.randperm(len(texts), generator=generator)[:12]]).backward()
        optimizer.step()


def train_target(untrained, folder):
    model = AutoModelForCausalLM.from_pretrained(untrained, dtype=torch.float32)
    train(model.parameters(), lambda batch: cross_entropy(model(batch).logits[:, 1:-1], batch[:, 2:]), 120)
    model.save_pretrained(shutil.copytree(untrained, folder, dirs_exist_ok=True))
    return str(folder)


def train_drafter(maker):
    train(maker.model.parameters(), maker.loss, 120)
    return maker.save()
