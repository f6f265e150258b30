"""Hugging Face's Qwen3.5, stock and under `wy_ops.patch_transformers()`.

The model has random bfloat16 weights and the default widths of `Qwen3_5TextConfig`: 4,096 channels,
and 16 key and 32 value heads of size 128. It is cut to four layers, in the real mix of three linear
to one of full attention, and to a vocabulary of 8,192.
"""

import argparse
import contextlib
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wy_ops
from ops_common.testing._accuracy import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Sizes(NamedTuple):
    widths: dict[str, int]
    training: tuple[int, int]
    """The batch and length."""
    decoding: list[int]
    """Batches."""
    prompt: int
    new_tokens: int
    repeats: int


REAL = Sizes({"vocab_size": 8192}, (2, 4096), [1, 64], 256, 32, 5)
TINY = Sizes(
    {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 64,
        "head_dim": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    (2, 96),
    [2],
    16,
    4,
    2,
)


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def _measure(
    function: Callable[[], Any], repeats: int, prepare: Callable[[], Any] = lambda: None
) -> tuple[float, float]:
    """The median time in ms, and the peak memory in MiB with the weights. The CPU's is NaN."""
    times = []
    for _ in range(1 + repeats):
        prepare()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started = _now()
        function()
        times.append(_now() - started)
    peak = torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else torch.nan
    return statistics.median(times[1:]), peak


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, length), generator=generator).to(DEVICE)


def _step(model: Any, tokens: Tensor) -> Tensor:
    """A forward and backward, with no optimiser. Returns the loss."""
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()


def _training(model: Any, sizes: Sizes) -> dict[str, float]:
    batch, length = sizes.training
    tokens = _tokens(model.train(), batch, length)
    elapsed, peak = _measure(lambda: _step(model, tokens), sizes.repeats, model.zero_grad)
    model.zero_grad()
    name = f"training step, {batch} × {length:,} tokens"
    return {f"{name}, ms": elapsed, f"{name}, peak MiB": peak}


@torch.no_grad()
def _generation(model: Any, batch: int, sizes: Sizes) -> dict[str, float]:
    """Greedy and eager, without `generate`'s own work."""
    prompt = _tokens(model.eval(), batch, sizes.prompt)

    def prefill() -> Any:
        return model(prompt, use_cache=True, logits_to_keep=1)

    prefill_ms, prefill_peak = _measure(prefill, sizes.repeats)
    prefilled: list[Any] = []

    def decode() -> None:
        output = prefilled.pop()
        for _ in range(sizes.new_tokens):
            # Transformers 5.24 renamed it.
            name = "cache" if "cache" in output else "past_key_values"
            output = model(output.logits.argmax(-1), **{name: output[name]})

    # Every run starts anew, so that the first has warmed the attention up for all its lengths.
    decode_ms, decode_peak = _measure(decode, sizes.repeats, lambda: prefilled.append(prefill()))
    return {
        f"prefill, {batch} × {sizes.prompt} tokens, ms": prefill_ms,
        f"prefill, {batch} × {sizes.prompt} tokens, peak MiB": prefill_peak,
        f"decoding, batch {batch}, ms per token": decode_ms / sizes.new_tokens,
        f"decoding, batch {batch}, peak MiB": decode_peak,
    }


def _results(model: Any, sizes: Sizes) -> tuple[float, Tensor]:
    """A loss, and the first linear layer's gradients, which have passed through every layer."""
    loss = _step(model.train(), _tokens(model, *sizes.training))
    layer = model.model.layers[0].linear_attn
    gradients = torch.cat([x.grad.flatten() for x in layer.parameters()]).cpu()
    model.zero_grad()
    return loss.item(), gradients


def describe_stock() -> str:
    """The versions, and the optional packages whose kernels stock transformers uses."""
    extras = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    names = "torch", "triton", "transformers"
    versions = ", ".join(f"{x} {importlib.import_module(x).__version__}" for x in names)
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    return f"{card}, {versions}, stock with {' and '.join(extras) or 'PyTorch'}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.qwen", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that only check this script")
    sizes = TINY if parser.parse_args().tiny else REAL
    if DEVICE == "cpu" and sizes is REAL:
        parser.error("the real sizes need a GPU; pass --tiny to check the script without one")

    if DEVICE == "cpu":  # Where fla is installed, transformers chooses it even with no GPU.
        sys.modules["fla"] = None  # type: ignore[assignment]
    transformers = importlib.import_module("transformers")
    layers = 3 * ["linear_attention"] + ["full_attention"]
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=4, layer_types=layers, **sizes.widths)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    print(
        f"{describe_stock()}"
        f"\nQwen3.5 with random bfloat16 weights, cut to 3 linear layers, 1 of full attention and a"
        f" vocabulary of {config.vocab_size:,}: {config.hidden_size:,} channels,"
        f" {config.linear_num_key_heads} key and {config.linear_num_value_heads} value heads of"
        f" size {config.linear_key_head_dim}\n",
        flush=True,
    )

    columns, results = [], []
    for patch in (contextlib.nullcontext, wy_ops.patch_transformers):
        with patch():
            results.append(_results(model, sizes))
            figures = _training(model, sizes)
            for batch in sizes.decoding:
                figures |= _generation(model, batch, sizes)
            columns.append(figures)

    print("| | stock | patched | ratio |\n| --- | --- | --- | --- |")
    for name, stock in columns[0].items():
        ours, digits = columns[1][name], 0 if name.endswith("MiB") else 2
        print(f"| {name} | {stock:,.{digits}f} | {ours:,.{digits}f} | {stock / ours:.2f} |")
    (stock_loss, stock_gradients), (loss, gradients) = results
    print(
        f"\nLoss: {stock_loss:.5f} stock and {loss:.5f} patched, {abs(loss - stock_loss):.1e} apart"
        f"\nThe first linear layer's gradients: {relative_error(gradients, stock_gradients):.1e}"
        " apart, relative to their norm"
    )


if __name__ == "__main__":
    main()
