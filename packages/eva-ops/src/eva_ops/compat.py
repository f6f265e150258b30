"""The names of EvaByte's kernels, so that moving over only changes an import."""

import torch
from torch import Tensor

from eva_ops._ops.agg import eva_agg
from eva_ops._ops.prep_kv import eva_prep_kv

__all__ = ["eva_agg_func_triton", "eva_prep_kv_func_triton", "triton_eva_prep_kv_fwd"]

eva_agg_func_triton = eva_agg
eva_prep_kv_func_triton = eva_prep_kv


def triton_eva_prep_kv_fwd(
    k: Tensor,
    v: Tensor,
    param_mu: Tensor,
    param_phi: Tensor,
    mask: Tensor | None,
    softmax_scale: float | None,
    chunksize: int,
) -> tuple[Tensor, Tensor]:
    """`eva_prep_kv` with no gradients."""
    with torch.no_grad():
        return eva_prep_kv(k, v, param_mu, param_phi, mask, softmax_scale, chunksize)
