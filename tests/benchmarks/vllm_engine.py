"""vLLM's engine, stock and with the plugin: `python -m tests.benchmarks.vllm_engine`.

The model is Qwen3.5 with random bfloat16 weights and the default widths of `Qwen3_5TextConfig`,
cut to fewer layers and a vocabulary of 8,192. Decodes run in CUDA graphs. The two engines start
together, each in a process of its own, and then take turns to be timed.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Sampling is greedy, and that sampler takes a minute to compile.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
VOCABULARY = 8192
SIDES = {"stock": "0", "ours": "1"}


class Load(NamedTuple):
    requests: int
    prompt: int
    new_tokens: int


LOADS = [
    Load(1, 512, 1),
    Load(1, 4096, 1),
    Load(1, 16384, 1),
    Load(1, 32, 64),
    Load(64, 32, 64),
    Load(64, 512, 64),
]
_engines: list[Any] = []


def qwen_config(layer_types: list[str], **widths: int) -> Any:
    """vLLM 0.26 knows only the model with a vision tower, which `start_engine` leaves out."""
    pairs = widths.get("head_dim", 256) // 8
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [(pairs + x) // 3 for x in (2, 1, 0)],
    }
    text = {"layer_types": layer_types, "num_hidden_layers": len(layer_types), **widths}
    return importlib.import_module("transformers").Qwen3_5Config(
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=text | {"rope_parameters": rope, "mamba_ssm_dtype": "float32"},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1},
    )


def decode_graphs(*tokens: int) -> dict[str, Any]:
    """A `compilation_config` with CUDA graphs of these sizes, and no `torch.compile`."""
    return {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [*tokens]}


def start_engine(model: str, **options: Any) -> Any:
    """`SEQOPS_VLLM_OPTIONS` may hold more of `LLM`'s arguments, as JSON."""
    from vllm import LLM

    # With `kv_cache_memory_bytes`, this share of the card has only to be free at the start.
    fixed = {"skip_tokenizer_init": True, "language_model_only": True}
    more = json.loads(os.environ.get("SEQOPS_VLLM_OPTIONS") or "{}")
    return LLM(model, **fixed | {"gpu_memory_utilization": 0.02} | options | more)


def _time(load: Load) -> float:
    """Seconds from submitting the requests until the last has finished."""
    from vllm import SamplingParams

    choose = random.Random(0)
    prompts = [
        {"prompt_token_ids": choose.choices(range(VOCABULARY), k=load.prompt)}
        for _ in range(load.requests)
    ]
    sampling = SamplingParams(
        temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False
    )
    started = time.perf_counter()
    _engines[0].generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - started


def _describe(model: Any) -> str:
    layer = model.language_model.model.layers[0].linear_attn
    if type(layer).__module__.startswith("vllm."):
        return f"vLLM's layer, with the {layer.gdn_prefill_backend} prefill"
    return type(layer).__module__


def _start(side: str, layers: int, compiled: bool) -> str:
    os.environ.update(ENVIRONMENT, WY_OPS_VLLM=SIDES[side])
    os.dup2(2, 1)  # vLLM logs to standard output
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    sizes = [1, 16, 32, 48, 64]
    graphs = {"cudagraph_capture_sizes": sizes} if compiled else decode_graphs(*sizes)
    with tempfile.TemporaryDirectory() as folder:
        qwen_config(kinds, vocab_size=VOCABULARY).save_pretrained(folder)
        engine = start_engine(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            max_model_len=max(x.prompt + x.new_tokens for x in LOADS),
            max_num_seqs=max(sizes),
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=layers * 200 * 2**20,
            compilation_config=graphs,
        )
        _engines.append(engine)
        for load in LOADS:
            _time(load)
    import torch
    import vllm

    (layer,) = engine.apply_model(_describe)
    return f"{side}: {layer}, in vLLM {vllm.__version__} on {torch.cuda.get_device_name()}"


def _row(load: Load, seconds: dict[str, list[float]]) -> str:
    if load.new_tokens == 1:
        name, form = f"first token of a prompt of {load.prompt:,}, ms", ".2f"
        figures = [[1e3 * x for x in seconds[side]] for side in SIDES]
    else:
        name = f"{load.requests} × ({load.prompt} + {load.new_tokens} new), new tokens/s"
        form, tokens = ",.0f", load.requests * load.new_tokens
        figures = [[tokens / x for x in seconds[side]] for side in SIDES]
    cells = [f"{statistics.median(x):{form}} ({min(x):{form}}–{max(x):{form}})" for x in figures]
    stock, ours = (statistics.median(seconds[side]) for side in SIDES)
    return f"| {name} | {' | '.join(cells)} | {stock / ours:.2f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, choices=range(4, 33, 4))
    parser.add_argument("--repeats", type=int, default=3, help="thrice as many for a first token")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, as vLLM does")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as stock, ProcessPoolExecutor(1, context) as ours:
        pools = dict(zip(SIDES, (stock, ours), strict=True))
        starts = [x.submit(_start, y, options.layers, options.compile) for y, x in pools.items()]
        print(*(x.result() for x in starts), sep="\n", flush=True)
        print(f"\n| {options.layers} layers, median (range) | stock | ours | speed-up |")
        print("| --- | --- | --- | --- |")
        for load in LOADS:
            seconds: dict[str, list[float]] = {side: [] for side in SIDES}
            for _ in range(options.repeats * (3 if load.new_tokens == 1 else 1)):
                for side, pool in pools.items():
                    seconds[side].append(pool.submit(_time, load).result())
            print(_row(load, seconds), flush=True)


if __name__ == "__main__":
    main()
