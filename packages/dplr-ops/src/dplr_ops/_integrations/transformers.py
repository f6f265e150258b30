"""`patch_transformers`: KDA in Hugging Face's models."""

from dplr_ops._ops.kda import chunk_kda, fused_recurrent_kda
from ops_common._integrations.transformers import TransformersPatch, patch_rule
from ops_common._integrations.transformers.rule import OPTIONS, Rule
from ops_common._runtime.backends import Backend

RULE = Rule(
    tested=("bailing_hybrid", "glm5_next", "kimi_linear"),
    functions=("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
    layer_names=("DeltaAttention", "TextLinearAttention"),
    chunked=chunk_kda,
    recurrent=fused_recurrent_kda,
    options=(*OPTIONS, "lower_bound"),
)


def patch_transformers(backend: Backend = "auto") -> TransformersPatch:
    """Make Hugging Face's Kimi-Linear, GLM-5-Next and Bailing hybrid use these ops.

    It covers training, prefill and decoding, and gives each packed document what it would get
    alone. The argument, the handle and the errors are those of `wy_ops.patch_transformers`, and
    the two patches can be in force together.
    """
    return patch_rule(RULE, backend)
