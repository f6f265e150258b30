"""The Triton backend. Every kernel here is memory-bound, and has one setting for all cards."""

from ops_common._modules._kernels.convolution import convolve, convolve_backward
from ops_common._modules._kernels.norms import norm, norm_backward

__all__ = ["convolve", "convolve_backward", "norm", "norm_backward"]
