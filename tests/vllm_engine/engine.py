"""Run vLLM's engine in a process of its own: `engine.py MODEL RESULTS SCENARIO...`.

With no GPU, the PyPI wheel lacks its CPU kernels. The engine then runs its CUDA code for this layer
and for attention, with its Triton kernels and ours in the interpreter.
"""

import ast
import collections
import functools
import gc
import json
import os
import random
import sys
from pathlib import Path

import torch

SCENARIOS = {
    "plain": {"enable_prefix_caching": False},
    "prefixes": {"enable_prefix_caching": True},
    "drafts": {
        "enable_prefix_caching": True,
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 2,
        },
    },
}
CPU_OPTIONS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**23,
    "distributed_executor_backend": "uni",
    "compilation_config": {"custom_ops": ["none"]},
}
VOCABULARY = 8
steps = collections.Counter()


def run_cuda_code_on_the_cpu():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    from triton.runtime.autotuner import Autotuner
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    Autotuner._bench = lambda *args, **kwargs: [0.0]
    attention = AttentionBackendEnum.TRITON_ATTN.get_path()
    type(current_platform).get_attn_backend_cls = classmethod(lambda *args, **kwargs: attention)

    # This module ends by replacing its Triton kernels with CPU ones, which take no drafts.
    from vllm.model_executor.layers.mamba.ops import causal_conv1d as convolution

    source = ast.parse(Path(convolution.__file__).read_text())
    source.body = [x for x in source.body if getattr(x, "name", "") == "causal_conv1d_update"]
    exec(compile(source, convolution.__file__, "exec"), vars(convolution))

    # The interpreter replaces `tl`'s functions, which these modules have already imported. Its loop
    # counters are Python's integers, where one kernel needs tensors.
    import triton.language as tl
    import vllm.third_party.flash_linear_attention.ops as fla

    for name, module in list(sys.modules.items()):
        for function in ("exp", "exp2", "log", "log2") if name.startswith(fla.__name__) else ():
            if vars(module).get(function) is getattr(tl, function):
                setattr(module, function, lambda x, function=function: getattr(tl, function)(x))
    fla.chunk_delta_h.range = lambda stop: (tl.full([], i, tl.int32) for i in range(stop))

    if os.environ.get("WY_OPS_VLLM"):
        from wy_ops._integrations.vllm import layer

        layer.check_platform = lambda: None
        for op in ("causal_conv1d", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"):
            setattr(layer, op, functools.partial(getattr(layer, op), backend="triton"))


def count_our_steps():
    """By the kinds of request in them, so that a test can tell what a scenario has reached."""
    from wy_ops._integrations.vllm import layer

    core = layer.GatedDeltaNet._forward_core

    def counted(self, *args, **kwargs):
        if step := (layer.get_forward_context().attn_metadata or {}).get(self.prefix):
            kinds = {
                "prefill": step.num_prefills,
                "decode": step.num_decodes,
                "draft": step.num_spec_decodes,
            }
            steps["+".join(name for name, count in kinds.items() if count)] += 1
            steps["checkpoint"] += step.checkpoint is not None
        return core(self, *args, **kwargs)

    layer.GatedDeltaNet._forward_core = counted


def warm_up(net):
    """As vLLM's profile run does on a GPU. If that has run, this does nothing."""
    layer = net.model.layers[0].linear_attn
    with torch.inference_mode():
        layer._warmup_prefill_kernels(layer.conv1d.weight.data.new_zeros(130, layer.conv_dim), 0)


def prompts():
    """Two rounds. One prompt is longer than a step, and the second round shares its prefix."""
    choose = random.Random(0)
    long, short, other = (choose.choices(range(VOCABULARY), k=n) for n in (330, 9, 140))
    return [[short, [7], long, other], [[*long[:270], 1, 2], [*other[:135], 3]]]


def make_model(folder):
    """The decay is weak, so that a lost state shows long after."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=16,
        initializer_range=0.2,
    )
    model = Qwen3_5ForCausalLM(config)
    model.model.layers[0].linear_attn.A_log.data.fill_(-6)
    model.save_pretrained(folder)


def generate(model, scenario):
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        skip_tokenizer_init=True,
        dtype="float16",
        max_model_len=512,
        max_num_seqs=3,
        max_num_batched_tokens=192,
        gpu_memory_utilization=0.1,
        **SCENARIOS[scenario] | ({} if torch.cuda.is_available() else CPU_OPTIONS),
    )
    if os.environ.get("WY_OPS_VLLM"):
        engine.apply_model(warm_up)
    steps.clear()
    sampling = [
        SamplingParams(temperature=0, max_tokens=n, logprobs=0, detokenize=False)
        for n in (14, 5, 9, 12)
    ]
    requests = [
        request
        for batch in prompts()
        for request in engine.generate(
            [{"prompt_token_ids": x} for x in batch], sampling[: len(batch)]
        )
    ]
    outputs = [request.outputs[0] for request in requests]
    return {
        "layers": engine.apply_model(
            lambda net: [
                type(x).__module__ for n, x in net.named_modules() if n.endswith("linear_attn")
            ]
        )[0],
        "tokens": [list(x.token_ids) for x in outputs],
        "logprobs": [[y.logprob for step in x.logprobs for y in step.values()] for x in outputs],
        "cached": [request.num_cached_tokens for request in requests],
        "steps": dict(+steps),
    }


if __name__ == "__main__":
    model, results, *scenarios = sys.argv[1:]
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
    )
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    if not torch.cuda.is_available():
        run_cuda_code_on_the_cpu()
    if os.environ.get("WY_OPS_VLLM"):
        count_our_steps()
    found = {}
    for scenario in scenarios:
        found[scenario] = generate(model, scenario)
        gc.collect()
    Path(results).write_text(json.dumps(found))
