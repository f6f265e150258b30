"""`patch_transformers`: the gated delta rule in Hugging Face's models."""

from ops_common._integrations.transformers import TransformersPatch, patch_rule
from ops_common._integrations.transformers.rule import Rule
from ops_common._runtime.backends import Backend
from wy_ops._integrations.fusion import layer_forward
from wy_ops._ops.chunk import chunk_gated_delta_rule
from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule

RULE = Rule(
    tested=(
        "lara_mini",
        "olmo_hybrid",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "qwen4",
        "qwen4_exp",
        "qwen4_moe",
    ),
    functions=("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    layer_names=("GatedDeltaNet",),
    chunked=chunk_gated_delta_rule,
    recurrent=fused_recurrent_gated_delta_rule,
    layer_forward=layer_forward,
)


def patch_transformers(backend: Backend = "auto") -> TransformersPatch:
    """Make Hugging Face's gated-delta models, such as Qwen3.5 and OLMo hybrid, use these ops.

    It covers training, prefill and decoding, in models made before or after the call, and gives
    each document of a packed batch what it would get alone. A release of transformers newer than
    those tested must first pass a self-check, which takes a few seconds on the CPU.

    Args:
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        A handle whose `families` lists what is patched, and whose `undo()` takes the patch back.
        It is also a context manager.

    Raises:
        RuntimeError: transformers is too old, or fails the self-check. Nothing has been changed.
    """
    return patch_rule(RULE, backend)
