"""Run vLLM's engine in a process of its own: `python -m tests.vllm_engine.engine SCENARIO FOLDER`.

On a GPU nothing in vLLM is replaced. With none, the PyPI wheel lacks its CPU kernels. The engine
then runs its CUDA code for this layer and for attention, with all Triton kernels interpreted.
"""

import ast
import collections
import functools
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.benchmarks.vllm_engine import ENVIRONMENT, decode_graphs, start_engine
from tests.vllm_engine import small

GPU = torch.cuda.is_available()
OURS = os.environ.get("WY_OPS_VLLM") == "1"
# Two or three requests run in a graph for four, with padding.
SCENARIOS = {
    "plain": {"enable_prefix_caching": False, "compilation_config": decode_graphs(1, 4)},
    "prefixes": {"enable_prefix_caching": True, "compilation_config": decode_graphs(1, 4)},
    "drafts": {
        "enable_prefix_caching": True,
        "compilation_config": decode_graphs(3, 12),
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 2,
        },
    },
    "compiled": {
        "enable_prefix_caching": True,
        "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]},
    },
}
CPU_OPTIONS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**23,
    "distributed_executor_backend": "uni",
    "compilation_config": {"custom_ops": ["none"]},
}
steps = collections.Counter()


def run_cuda_code_on_the_cpu():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.platforms import current_platform
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import torch_utils
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    # vLLM 0.26 does not read `VLLM_TARGET_DEVICE`.
    current_platform.__class__, torch_utils.PIN_MEMORY = CpuPlatform, False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.silu_and_mul = None  # looked up, but never called
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    Autotuner._bench = lambda *args, **kwargs: [0.0]
    attention = AttentionBackendEnum.TRITON_ATTN.get_path()
    CpuPlatform.get_attn_backend_cls = classmethod(lambda *args, **kwargs: attention)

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

    # One grid function writes to its argument, which the interpreter then gives to the kernel.
    launch = InterpretedFunction.run

    def run(self, *args, grid, **kwargs):
        return launch(
            self, *args, grid=(lambda x: grid(dict(x))) if callable(grid) else grid, **kwargs
        )

    InterpretedFunction.run = run

    # In 0.26 the layer would call a kernel that the wheel lacks, and the sampler's warm-up one that
    # the interpreter cannot run.
    if importlib.metadata.version("vllm").startswith("0.26."):
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as stock
        from vllm.v1.worker.cpu_model_runner import CPUModelRunner

        CPUModelRunner.warming_up_model = lambda self: None
        stock.QwenGatedDeltaNetAttention.forward_cpu = stock.QwenGatedDeltaNetAttention.forward_cuda

    if OURS:
        from wy_ops._integrations.vllm import layer

        layer.check_platform = lambda: None
        for op in ("causal_conv1d", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"):
            setattr(layer, op, functools.partial(getattr(layer, op), backend="triton"))


def count_steps():
    """By the kinds of request in them. The layer does not see the steps that a graph replays."""
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder

    build, replay = Builder.build, torch.cuda.CUDAGraph.replay

    def counted_build(self, *args, **kwargs):
        step = build(self, *args, **kwargs)
        kinds = {
            "prefill": step.num_prefills,
            "decode": step.num_decodes,
            "draft": step.num_spec_decodes,
        }
        steps["+".join(name for name, count in kinds.items() if count)] += 1
        steps["resumed"] += bool(step.num_prefills and step.prefill_has_initial_state.any())
        steps["checkpoint"] += getattr(step, "checkpoint", None) is not None
        return step

    def counted_replay(self):
        steps["graph"] += 1
        replay(self)

    Builder.build, torch.cuda.CUDAGraph.replay = counted_build, counted_replay


def linear_layers(net):
    return [x for name, x in net.named_modules() if name.endswith("linear_attn")]


def warm_up(net):
    """As vLLM's profile run does on a GPU."""
    layer = linear_layers(net)[0]
    with torch.inference_mode():
        layer._warmup_prefill_kernels(layer.conv1d.weight.data.new_zeros(130, layer.conv_dim), 0)


def generate(engine):
    """In two rounds, so that the second can find the first's prefixes."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": x} for x in small.prompts(small.SIZE)]
    sampling = [
        SamplingParams(temperature=0, max_tokens=n, logprobs=small.VOCABULARY, detokenize=False)
        for n in small.NEW_TOKENS
    ]
    return [
        request
        for part in (slice(4), slice(4, None))
        for request in engine.generate(prompts[part], sampling[part], use_tqdm=False)
    ]


def report(engine):
    import vllm

    steps.clear()
    requests = generate(engine)
    outputs = [request.outputs[0] for request in requests]
    counters = {x.name: x.value for x in engine.get_metrics() if hasattr(x, "value")}
    return {
        "release": vllm.__version__,
        "layers": [type(x).__module__ for x in engine.apply_model(linear_layers)[0]],
        "tokens": [list(x.token_ids) for x in outputs],
        "logprobs": [[[y[n].logprob for n in sorted(y)] for y in x.logprobs] for x in outputs],
        "cached": [request.num_cached_tokens for request in requests],
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens"),
        "steps": dict(+steps),
    }


def kernels(engine):
    """The names of all that the GPU runs for the same requests, in graphs or not."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(engine)
        torch.cuda.synchronize()
    return sorted({event.name for event in profile.events()})


def main(scenario, folder):
    os.environ.update(ENVIRONMENT)
    if scenario != "compiled":
        os.environ["TORCH_COMPILE_DISABLE"] = "1"  # vLLM would compile its log-probabilities
    if not GPU:
        run_cuda_code_on_the_cpu()
    count_steps()
    size = small.SIZE
    options = {
        "dtype": size.dtype,
        "max_model_len": 4 * size.block,
        "max_num_seqs": 4,
        "max_num_batched_tokens": size.step,
        "kv_cache_memory_bytes": 2**28,
        "disable_log_stats": False,
    }
    with tempfile.TemporaryDirectory() as model:
        small.make_model(size).save_pretrained(model)
        engine = start_engine(model, **options | SCENARIOS[scenario] | ({} if GPU else CPU_OPTIONS))
        if OURS and not GPU:
            engine.apply_model(warm_up)
        (folder / "report.json").write_text(json.dumps(report(engine)))
        if GPU:
            (folder / "kernels.json").write_text(json.dumps(kernels(engine)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
