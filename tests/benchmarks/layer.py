"""One `Qwen3_5GatedDeltaNet` of transformers, stock and under `wy_ops.patch_transformers()`.

It is 2,048 wide, with random bfloat16 weights and 16 key and 32 value heads of size 128.
"""

import argparse
import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import DeviceType

import wy_ops
from ops_common.testing._accuracy import relative_error
from tests.benchmarks import measure
from tests.benchmarks.qwen import describe_stock
from tests.benchmarks.rows import Call

WIDTH, TOKENS = 2048, (4, 4096)


def _outside_matmuls(function: Callable[[], Any]) -> list[float]:
    """The time in ms of each kernel that is not a projection's."""
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    events = list(profile.events() or [])
    matmuls = {kernel.name for x in events if x.name == "aten::mm" for kernel in x.kernels}
    on_device = (x for x in events if x.device_type == DeviceType.CUDA)
    return [x.device_time / 1e3 for x in on_device if x.name not in matmuls]


def _training(call: Call, d_out: Tensor) -> dict[str, float]:
    _, step = measure.parts(call, [d_out])
    return {
        "training step, ms": min(measure.medians(step)),
        "of which outside the projections' matmuls, ms": sum(_outside_matmuls(step)),
        "peak memory, MiB": measure.peak_mib(call, [d_out]),
    }


@torch.no_grad()
def _decoding(layer: Any, x: Tensor, cache: Any) -> dict[str, float]:
    layer(x[:1, :64], cache_params=cache)
    step = functools.partial(layer, x[:1, :1].clone(), cache_params=cache)
    us = measure.eager_us(step, calls=200, rounds=5)
    return {
        "launches in a decode step, besides the projections'": len(_outside_matmuls(step)),
        "eager decode step, batch 1, µs": us,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.layer", description=__doc__)
    parser.parse_args()
    measure.require_gpu(parser)

    transformers = importlib.import_module("transformers")
    qwen = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    config = transformers.Qwen3_5TextConfig(hidden_size=WIDTH)
    torch.manual_seed(0)
    layer = qwen.Qwen3_5GatedDeltaNet(config, 0).to("cuda", torch.bfloat16)
    x, d_out = torch.randn(2, *TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda")
    call = Call(lambda: layer(x), {"x": x.requires_grad_(), **dict(layer.named_parameters())})
    print(f"{describe_stock()}\n", flush=True)

    columns, results = [], []
    for patch in (contextlib.nullcontext, wy_ops.patch_transformers):
        with patch():
            results.append(measure.step(call, [d_out]))
            cache = transformers.DynamicCache(config=config)
            columns.append(_training(call, d_out) | _decoding(layer, x.detach(), cache))

    print("| | stock | patched |\n| --- | --- | --- |")
    for name, stock in columns[0].items():
        digits = 2 if name.endswith("ms") else 0
        print(f"| {name} | {stock:,.{digits}f} | {columns[1][name]:,.{digits}f} |")
    print("\nThe patched layer's distance from stock, relative to the norm:")
    for name, expected in results[0].items():
        print(f"{name}: {relative_error(results[1][name], expected):.1e}")


if __name__ == "__main__":
    main()
