"""EvaByte's bytes per second, stock and under `eva_ops.patch_evabyte`.

The model has random bfloat16 weights and the released widths: 4,096 channels, 32 heads, a window of
2,048 and chunks of 16. Only the time after the prompt counts. Random heads draft badly, so
`multi_byte_generate` takes about one byte a tree, and its rate is in effect trees per second.

It needs transformers 4.47, and the folder that holds your copy of the model's code.
"""

import argparse
import contextlib
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import eva_ops
from tests.benchmarks import measure

CONFIG = {
    "window_size": 2048,
    "chunk_size": 16,
    "num_pred_heads": 8,
    "max_position_embeddings": 32768,
    "fp32_logits": True,
    "fp32_skip_add": True,
    "return_dict": False,
    "pad_token_id": 0,
    # It is no byte, so no run stops early.
    "eos_token_id": 320,
}
CASES = [("generate", 1), ("generate", 8), ("multi_byte_generate", 1)]


def load(folder: Path, **config: Any) -> Any:
    sys.path.insert(0, str(folder.resolve().parent))
    modeling = importlib.import_module(f"{folder.resolve().name}.modeling_evabyte")
    torch.manual_seed(0)
    return modeling.EvaByteForCausalLM(modeling.EvaByteConfig(**CONFIG | config)).eval()


def bytes_per_second(model: Any, run: Callable[[], int]) -> float:
    """`run` gives the bytes that it made after the prompt's forward, which starts the clock."""
    marks: list[float] = []

    def mark() -> None:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    with model.lm_head.register_forward_hook(lambda *args: None if marks else mark()):
        made = run()
    mark()
    return made / (marks[1] - marks[0])


def line(model: Any, method: str, batch: int, context: int, new: int = 128) -> str:
    prompt = torch.randint(1, model.config.vocab_size, (batch, context), device=model.device)
    stepwise = method == "generate"
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False} if stepwise else {}

    def run() -> int:
        out = getattr(model, method)(input_ids=prompt, max_new_tokens=new, **options)
        return int(batch * (out.shape[1] - context - stepwise))

    rates = []
    for patch in contextlib.nullcontext, eva_ops.patch_evabyte:
        with patch(model):
            run()
            rates.append(statistics.median(bytes_per_second(model, run) for _ in range(3)))
    stock, ours = rates
    return (
        f"| `{method}` | {batch} | {context:,} | {stock:,.1f} | {ours:,.1f} | {ours / stock:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.evabyte", description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds modeling_evabyte.py")
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    if not (arguments.folder / "modeling_evabyte.py").is_file():
        parser.error(f"{arguments.folder} has no modeling_evabyte.py")
    measure.require_gpu(parser)
    with torch.device("cuda"):
        model = load(arguments.folder, num_hidden_layers=arguments.layers).bfloat16()
    print(f"{torch.cuda.get_device_name()}, {arguments.layers} layers, in bytes per second\n")
    print("| call | batch | context | stock | patched | ratio |\n" + "| --- " * 6 + "|")
    for context in 2000, 32000:
        for method, batch in CASES:
            print(line(model, method, batch, context), flush=True)


if __name__ == "__main__":
    main()
