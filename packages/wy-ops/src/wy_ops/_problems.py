"""The operators' arguments, and the sizes of what the Triton backend saves for the backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._linear.gated import VECTORS
from ops_common._linear.split import allocate_chunk_table, allocate_splits, scan_shape
from ops_common._modules._problems import Convolution
from ops_common._runtime.dtypes import working_type


class DeltaRule(NamedTuple):
    """Tensors are `[B, T, H, …]`, and q, k and v have one type."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    A_log: Tensor | None
    """If given, `g` is the gate's input and not yet the log decay."""
    dt_bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    use_qk_l2norm_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool
    batch_invariant: bool = False

    @property
    def sigmoid_factor(self) -> int:
        """β is this many times the sigmoid of `beta`. For 0 it is `beta` itself."""
        return self.use_beta_sigmoid_in_kernel + self.allow_neg_eigval


class Saved(NamedTuple):
    """What the Triton forward computes and the backward reads again."""

    vectors: Tensor
    """`[slots, HV, VECTORS, chunk]`: see `_linear._kernels.gated.vectors`."""
    matrices: Tensor
    """`[slots, HV, 2 × chunk, chunk]`: the rows of T, then those of P. Empty outside training."""
    h_split: Tensor
    transitions: Tensor
    chunk_bounds: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @classmethod
    def allocate(cls, p: DeltaRule, training: bool, sharded: bool) -> "Saved":
        shape, heads = scan_shape(p.k, p.v), p.v.shape[2]
        slots, chunk = shape.slots(p.cu_seqlens), shape.chunk
        matrices = slots, heads, 2 * chunk, chunk
        return cls(
            p.v.new_empty(slots, heads, VECTORS, chunk, dtype=torch.float32),
            p.v.new_empty(matrices if training else 0, dtype=working_type(p.v.dtype)),
            *allocate_splits(p.k, p.v, sharded),
            *allocate_chunk_table(p.cu_seqlens, p.v, chunk),
        )


class Mixer(NamedTuple):
    """All of a Gated DeltaNet layer between its projections, but for the norm's gate z."""

    qkv: Tensor
    """`[B, T, 2 H K + HV V]`, before the convolution and its SiLU."""
    conv_weight: Tensor
    g: Tensor
    """`[B, T, HV]`, before its activation, like `beta`."""
    beta: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    cu_seqlens: Tensor | None
    key: int
    value: int
    allow_neg_eigval: bool
    eps: float
    swish: bool

    @property
    def out_shape(self) -> tuple[int, ...]:
        """`[B, T, HV, V]`."""
        return *self.g.shape, self.value

    @property
    def key_heads(self) -> int:
        return (self.qkv.shape[2] - self.g.shape[2] * self.value) // (2 * self.key)

    @property
    def convolution(self) -> Convolution:
        return Convolution(self.qkv, self.conv_weight, None, None, None, self.cu_seqlens, silu=True)

    def heads_of(self, x: Tensor) -> list[Tensor]:
        """Views of q, k and v in a dense tensor like `qkv`. A plan can trace these."""
        (batch, length, channels), start, views = x.shape, 0, []
        for heads, size in [(self.key_heads, self.key)] * 2 + [(self.g.shape[2], self.value)]:
            strides = length * channels, channels, size, 1
            views.append(x.narrow(2, start, 0).as_strided((batch, length, heads, size), strides))
            start += heads * size
        return views

    def rule(self, convolved: Tensor) -> DeltaRule:
        q, k, v = self.heads_of(convolved)
        return DeltaRule(
            *(q, k, v, self.g, self.beta, self.A_log, self.dt_bias, None, self.cu_seqlens),
            scale=int(self.key) ** -0.5,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=False,
        )


class Representation(NamedTuple):
    """Tensors are `[B, T, H, …]` with one head count, and `beta` is float32 or float64."""

    k: Tensor
    v: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    chunk: int
