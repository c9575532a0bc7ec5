"""Milliseconds to pass N rows through the weights of a 1.7B model, with the matrix kernel and with torch."""

import argparse
import statistics
import time

import torch

from draftline_kernels import native
from draftline_kernels.matmul import Linear, linear

# SmolLM2-1.7B: (outputs, inputs, gated) for each product of a layer, and the head.
LAYER = [(6144, 2048, False), (2048, 2048, False), (16384, 2048, True), (2048, 8192, False)]
SHAPES = LAYER * 24 + [(49152, 2048, False)]


def pass_ms(products: list[Linear], num_rows: int) -> float:
    inputs = {size: torch.randn(num_rows, size) for size in (2048, 8192)}
    start = time.perf_counter()
    for product, (_, num_inputs, _) in zip(products, SHAPES, strict=True):
        product(inputs[num_inputs])
    return (time.perf_counter() - start) * 1000


def main() -> None:
    variants = {variant.name: variant for variant in native.variants()} | {"torch": None}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=variants, default=list(variants)[:1])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 6, 8, 12, 16, 32, 64, 128])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    weights = {shape: (torch.randn(shape[:2]) * 0.02).bfloat16() for shape in set(SHAPES)}
    print(f"{'rows':<12}" + "".join(f"{num_rows:>8}" for num_rows in args.rows))
    for name in args.variants:
        products = [linear(weights[shape].chunk(2), None, variants[name], gated=shape[2]) for shape in SHAPES]
        rounds = [[pass_ms(products, num_rows) for num_rows in args.rows] for _ in range(args.rounds)]
        medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
        print(f"{name:<12}" + "".join(f"{ms:>8.1f}" for ms in medians))
        print(f"{'  / first':<12}" + "".join(f"{ms / medians[0]:>8.2f}" for ms in medians), flush=True)
        del products


if __name__ == "__main__":
    main()
