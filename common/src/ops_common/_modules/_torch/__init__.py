"""The PyTorch backend. It computes in float32, or float64 if given that."""

from ops_common._modules._torch.convolution import convolve, convolve_backward
from ops_common._modules._torch.norms import norm, norm_backward

__all__ = ["convolve", "convolve_backward", "norm", "norm_backward"]
