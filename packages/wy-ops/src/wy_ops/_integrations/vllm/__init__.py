"""The vLLM plugin. vLLM calls `register` in each of its processes, whenever wy-ops is installed."""

import os

RELEASES = ("0.26", "0.36")


def register() -> None:
    """With `WY_OPS_VLLM=1`, replace vLLM's Gated DeltaNet layer. Otherwise import nothing."""
    wanted = os.environ.get("WY_OPS_VLLM") or "0"
    if wanted not in ("0", "1"):
        raise ValueError(f"WY_OPS_VLLM must be 0 or 1, got {wanted!r}")
    if wanted == "0":
        return

    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        raise RuntimeError(
            f"WY_OPS_VLLM=1 needs vLLM {' or '.join(RELEASES)}, got {vllm.__version__}"
        )
    import wy_ops._integrations.vllm.layer  # noqa: F401 (it registers the layer, once)
