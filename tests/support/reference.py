"""What transformers gives: the standard that the server is held to."""

import functools

import torch
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from draftline_kernels.pick import reference


@functools.cache
def load(folder, dtype=torch.float64):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager").eval()


@torch.no_grad()
def logits(folder, tokens, dtype=torch.float64):
    return load(folder, dtype)(torch.tensor([tokens])).logits[0]


def greedy(folder, prompt, max_tokens, dtype=torch.float64, **options):
    output = load(folder, dtype).generate(torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


def processed_logits(folder, prompt, output, **sampling):
    ids, scores = torch.tensor([prompt + output]), logits(folder, prompt + output)[-1:].clone()
    for token, bias in sampling.get("logit_bias", {}).items():
        scores[0, token] += bias
    if penalty := sampling.get("repetition_penalty"):
        scores = RepetitionPenaltyLogitsProcessor(penalty)(ids, scores)
    for token in set(output):
        scores[0, token] -= output.count(token) * sampling.get("frequency_penalty", 0)
        scores[0, token] -= sampling.get("presence_penalty", 0)
    scores /= sampling.get("temperature") or 1
    for name, warper in [("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)]:
        if name in sampling:
            scores = warper(sampling[name])(ids, scores)
    return scores[0]


def sample(folder, prompt, max_tokens, seed=0, **sampling):
    """A plain loop, with the server's noise. It doesn't stop at EOS."""
    output = []
    for position in range(len(prompt), len(prompt) + max_tokens):
        scores = processed_logits(folder, prompt, output, **sampling)
        if sampling.get("temperature"):
            hashes = reference.hash_tokens(torch.tensor([reference.noise_key(seed, position)]), len(scores))
            scores = scores + reference.gumbel(hashes, torch.float64)[0]
        output.append(int(scores.argmax()))
    return output
