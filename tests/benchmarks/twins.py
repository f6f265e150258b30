"""Time the Gluon kernels against their plain twins, on shapes that the main tables leave out.

Each call runs in a CUDA graph, so the times are the GPU's alone.
"""

import argparse
import contextlib

import torch
from torch import Tensor

from ops_common.testing._accuracy import relative_error, tensors
from ops_common.testing._op import Op, plain_kernels
from tests.benchmarks import measure
from tests.benchmarks.rows import Call

EVA, GATED, RWKV = "eva_attention", "chunk_gated_delta_rule", "chunk_rwkv7"
SIZES = "batch", "length", "heads", "group", "key", "value"
CASES = [
    (EVA, torch.bfloat16, (1, 32768, 8, 4, 64, 64)),
    (EVA, torch.bfloat16, (4, 9000, 32, 1, 128, 128)),
    (EVA, torch.bfloat16, (1, 2048, 32, 1, 128, 128)),
    (EVA, torch.float16, (1, 32768, 32, 1, 128, 128)),
    (GATED, torch.bfloat16, (8, 4096, 16, 3, 128, 128)),
    (GATED, torch.bfloat16, (8, 4096, 30, 1, 96, 192)),
    (GATED, torch.bfloat16, (32, 1000, 16, 2, 128, 128)),
    (GATED, torch.bfloat16, (1, 9000, 16, 2, 128, 128)),
    (GATED, torch.bfloat16, (1, 2048, 16, 2, 128, 128)),
    (RWKV, torch.bfloat16, (32, 1000, 64, 1, 64, 64)),
    (RWKV, torch.bfloat16, (1, 2048, 64, 1, 64, 64)),
]


def prepare(op: Op, sizes: tuple[int, ...]) -> tuple[Call, list[Tensor]]:
    """The op's own example, with no states and with EvaByte's windows."""
    example = op.example(None, **dict(zip(SIZES, sizes, strict=True)))
    if op.name == EVA:
        example = example.replace(window_size=2048, chunk_size=16)
    else:
        example = example.replace(initial_state=None, output_final_state=False)
    leaves = {name: x.requires_grad_() for name, x in example.floats.items()}
    call = Call(lambda: op.call(**example.arguments), leaves)
    return call, [torch.randn_like(x) for x in tensors(call.run())]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.twins", description=__doc__)
    parser.parse_args()
    measure.require_gpu(parser)
    print(f"| op | type | {', '.join(SIZES)} | forward, ms | with backward, ms | difference |")
    print("| --- " * 6 + "|")
    for name, dtype, sizes in CASES:
        call, d_outs = prepare(Op(name, "triton", "cuda", dtype), sizes)
        results, times = [], []
        for context in plain_kernels, contextlib.nullcontext:
            with context():
                results.append(measure.step(call, d_outs))
                times.append([measure.graphed(part) for part in measure.parts(call, d_outs)])
        error = measure.worst(relative_error(x, results[0][n]) for n, x in results[1].items())
        cells = " | ".join(f"{old:.2f} → {new:.2f}" for old, new in zip(*times, strict=True))
        print(f"| {name} | {dtype} | {sizes} | {cells} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
