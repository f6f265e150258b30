"""What vLLM 0.26 lacks. It ends a prefill step where it wants a state, and has no checkpoints."""

from typing import Any

import vllm

if not vllm.__version__.startswith("0.26."):
    from vllm.model_executor.layers.mamba import abstract
    from vllm.model_executor.layers.mamba import checkpoint as checkpoints

    checkpoint_grid = abstract.get_mamba_prefill_checkpoint_grid
    Checkpoint = checkpoints.MambaPrefillCheckpointMetadata
    Exporter = checkpoints.MambaPrefillCheckpointExporter


class Defaults:
    """The layer's last base, so that vLLM's own attributes hide these."""

    beta_scale = 1.0
    use_replayssm = False
    _exports_checkpoints = False


def checkpoint(step: Any) -> Any:
    """The states that the scheduler wants from the middle of this step's prefills, or None."""
    return getattr(step, "checkpoint", None)
