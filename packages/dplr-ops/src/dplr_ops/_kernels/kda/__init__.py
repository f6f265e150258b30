"""KDA on the Triton backend. In a chunk, with G the running sum of g and Eᵢⱼ = e^(Gᵢ − Gⱼ),

    Akkᵢⱼ = Σ kᵢ kⱼ Eᵢⱼ  for i > j      T = (I + Akk β)⁻¹      U = T (V − (K e^G) S)
    Aqkᵢⱼ = Σ qᵢ kⱼ Eᵢⱼ  for i ≥ j      P = scale Aqk β        O = scale (Q e^G) S + P U

    S′ = e^G_end S + (β K e^(G_end − G))ᵀ U

β goes with the key that writes, so β = 0 needs no special case, and dV is the reverse scan's Z.
`prepare` writes T, P and the three decayed tiles, which the gated rule's scans then take.
"""

from torch import Tensor

from dplr_ops._kernels.kda.gradients import gradients
from dplr_ops._kernels.kda.operands import Operands, allocate_scratch
from dplr_ops._kernels.kda.prepare import prepare
from dplr_ops._kernels.kda.step import step as step
from ops_common._linear._kernels.call import BackwardParts
from ops_common._linear._kernels.gated.reverse_scan import launch_reverse_scan
from ops_common._linear._kernels.gated.scan import launch_scan
from ops_common._linear.problem import Backward, Forward
from ops_common._runtime.plans import opaque


def forward(call: Forward) -> None:
    with Operands.forward(call) as (x, scan):
        prepare(x)
        x.scan_segments(launch_scan, scan)


@opaque
def _sum_groups(by_value_head: Tensor, grad: Tensor) -> None:
    grad.copy_(by_value_head.unflatten(1, (grad.shape[1], -1)).sum(2))


@opaque
def _sum_slots(partials: Tensor, grad: Tensor) -> None:
    by_head = grad.view(partials.shape[1], -1)
    by_head.copy_(partials.sum(0)[:, : by_head.shape[1]])


def backward(call: Backward) -> None:
    parts = BackwardParts(Operands, call)
    scratch = allocate_scratch(parts.p, call.saved, parts.count)
    for x, scan, grads, own in parts:
        working = scratch.working(grads, own)
        launch_scan(x, x.forward_scan._replace(states=scratch.states, updates=scratch.updates))
        x.scan_segments(launch_reverse_scan, scan._replace(out=working.v, states=scratch.d_states))
        gradients(x, scan.values, working, scratch)
        if scratch.dq is not None:
            _sum_groups(working.q, grads.q)
            _sum_groups(working.k, grads.k)
        if scratch.dv is not None:
            grads.v.copy_(working.v)
    for name in ("A_log", "dt_bias"):
        if (grad := getattr(call.grads, name)) is not None:
            _sum_slots(getattr(scratch, f"d_{name}"), grad)
