"""A layer's decode step in two launches: the convolution, and then the gates, rule and norm."""

from torch import Tensor

from ops_common._linear._kernels.fused_recurrent import OutputNorm
from ops_common._linear.pools import NO_POOL
from ops_common._modules._kernels.convolution import convolve
from wy_ops._kernels.step import step
from wy_ops._problems import Mixer


def layer_step(p: Mixer, z: Tensor, conv_state: Tensor, state: Tensor, out: Tensor) -> None:
    """Both states are updated in place."""
    convolved = p.qkv.new_empty(p.qkv.shape)
    convolve(p.convolution._replace(initial_state=conv_state), convolved, conv_state, NO_POOL)
    rule = p.rule(convolved)._replace(initial_state=state)
    step(rule, out, state, NO_POOL, OutputNorm(z, p.norm_weight, p.eps, p.swish))
