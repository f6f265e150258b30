"""The Triton backend: the operator as a sequence of launches."""

from dplr_ops._kernels.float16 import float16_twin
from dplr_ops._kernels.gradients import fused_backward, gradients
from dplr_ops._kernels.levels import prepare_hard
from dplr_ops._kernels.operands import Factors, Operands, Scores
from dplr_ops._kernels.prepare import prepare
from dplr_ops._kernels.scan import launch_scan
from dplr_ops._kernels.step import step as step
from ops_common._linear._kernels.call import BackwardParts, Scan
from ops_common._linear.batch_split import scratch_like
from ops_common._linear.problem import Backward, Forward


def _matrices(x: Operands, scan: Scan) -> None:
    """The scores that this scan reads, and in the forward T."""
    forward, fused = not scan.reverse, x.fuses(scan.values)
    if twin := float16_twin(x, "scores"):
        twin.matrices(x, forward)
        return
    if forward or not fused:
        prepare(x, forward, fused)
    prepare_hard(x, forward)


def forward(call: Forward) -> None:
    saved = call.saved
    with Operands.forward(call) as (x, scan):
        x.scores = Scores(*(scratch_like(saved.inverses) for _ in Scores._fields))
        _matrices(x, scan)
        if saved.states.numel():
            scan = scan._replace(states=saved.states, updates=saved.updates)
        x.scan_segments(launch_scan, scan)


def backward(call: Backward) -> None:
    parts, saved = BackwardParts(Operands, call), call.saved
    p, key = parts.p, parts.p.k.shape[3]
    # A chunk's scores are last read before its dq, dk and da are written, so they use those three
    # buffers if they fit.
    fit = p.k.dtype == saved.inverses.dtype and key >= saved.inverses.shape[3]
    scratch = [] if fit else [scratch_like(saved.inverses, parts.count) for _ in Scores._fields]
    # The twin reads each chunk's Z before it writes that chunk's db, so they can share a buffer.
    twin = fused_backward(p, parts.d_out)
    z_in_db = twin and key == p.v.shape[3]
    d_states = scratch_like(saved.states, parts.count)
    z = None if z_in_db else scratch_like(saved.updates, parts.count)
    for x, scan, grads, _ in parts:
        like, outputs = x.saved.inverses, Factors(*(getattr(grads, n) for n in Factors._fields))
        shared = (t if twin else t.as_strided(like.shape, like.stride()) for t in outputs[:3])
        x.scores = Scores(*scratch or shared)
        _matrices(x, scan)
        reverse = scan._replace(states=d_states, updates=grads.b if z is None else z)
        if twin:
            twin.backward(x, reverse, outputs)
        else:
            x.scan_segments(launch_scan, reverse)
            gradients(x, reverse, outputs)
