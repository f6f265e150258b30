"""The gradients within a subchunk, by the recurrence itself, in float32 and with no tensor cores.

With d = e^g, and for each token j that writes,

    kᵢ = dᵢ kᵢ₋₁      bᵢ = dᵢ bᵢ₋₁      from kⱼ and bⱼ

is what is left of its k and b after token i. The adjoint of that recurrence takes 14 instructions
for each pair. No terms of dg cancel, and no factor is above 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dplr_ops._kernels.float16.hopper.runs import SUBCHUNK, SUBCHUNKS, run_layout, unbind
from dplr_ops._kernels.operands import Factors
from ops_common._kernels.hopper import pinned
from ops_common._kernels.tile import Value

TOKEN = gl.constexpr(run_layout(1, 8))
_FOUR = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 2], [1, 0]))


@gluon.jit
def decayed_from(x: gl.tensor, d: Value) -> Value:
    """`x`, and then what is left of it after each decay."""
    left: Value = (x,)
    for i in gl.static_range(len(d)):
        left += (left[i] * d[i],)
    return left


@gluon.jit
def _plus(run: Value, AT: gl.constexpr, x: Value, y: Value) -> Value:
    """`run`, with x₀y₀ + x₁y₁ added to one token."""
    changed = (pinned(run[AT] + x[0] * y[0] + x[1] * y[1]),)
    return run[:AT] + changed + run[AT + 1 :]


@gluon.jit
def _through_start(q: Value, a: Value, d: Value, dq: Value, da: Value, d_total: gl.tensor) -> Value:
    """dq, da and dg through what comes from before the subchunk."""
    reach = decayed_from(gl.full(d_total.shape, 1.0, gl.float32, TOKEN), d)
    adjoint = d_total
    grads: Value = (), (), ()
    for i in gl.static_range(SUBCHUNK - 1, -1, -1):
        adjoint += q[i] * dq[i]
        grads = (
            (reach[i + 1] * dq[i],) + grads[0],
            (reach[i] * da[i],) + grads[1],
            (reach[i + 1] * adjoint,) + grads[2],
        )
        adjoint = adjoint * d[i] + a[i] * da[i]
    return grads


@gluon.jit
def subchunk_gradients(x: Factors, outer: Factors, pairs: Value) -> Factors:
    """The gradients of q, k, a, b and g, from runs. `x.w` is d.

    `outer` has the gradients of q and a decayed from the subchunk's start, of k and b decayed to
    its end, and of its total decay. `pairs` is `[subchunks, (i, j, 4)]` in shared memory, and has
    each pair's dAqk, dAqb, dAak and dAab.
    """
    q, a, d = x.q, x.a, x.w
    dq, da, dg = _through_start(q, a, d, outer.q, outer.a, outer.w)
    dk: Value = ()
    db: Value = ()
    for j in gl.static_range(SUBCHUNK):
        k, b = decayed_from(x.k[j], d[j + 1 :]), decayed_from(x.b[j], d[j + 1 :])
        grad_k, grad_b = outer.k[j], outer.b[j]
        for i in gl.static_range(SUBCHUNK - 1, j - 1, -1):
            four = pairs.slice(4 * (SUBCHUNK * i + j), 4, 1).load(_FOUR)
            qk, qb, ak, ab = unbind(four.reshape([SUBCHUNKS, 1, 4]))
            grad_k, grad_b = grad_k + q[i] * qk, grad_b + q[i] * qb
            dq = _plus(dq, i, (k[i - j], b[i - j]), (qk, qb))
            if i > j:
                dg = _plus(dg, i, (k[i - j], b[i - j]), (grad_k, grad_b))
                da = _plus(da, i, (k[i - j - 1], b[i - j - 1]), (ak, ab))
                grad_k, grad_b = grad_k * d[i] + a[i] * ak, grad_b * d[i] + a[i] * ab
        dk += (grad_k,)
        db += (grad_b,)
    return Factors(dq, dk, da, db, dg)
