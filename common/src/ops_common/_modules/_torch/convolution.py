"""The convolution, on rows in which each sequence's W-column state stands before its tokens.

No window then reaches another sequence. The equations are those of `_kernels.convolution`.
"""

import torch
from torch import Tensor

from ops_common._linear.pools import PoolIndices, Requests
from ops_common._modules._problems import Convolution
from ops_common._runtime.dtypes import accumulator, common_type
from ops_common._runtime.varlen import sequence_lengths


class _Padded:
    """`cu_seqlens` are within the row."""

    def __init__(self, p: Convolution) -> None:
        (batch, length, channels), self.width = p.x.shape, p.weight.shape[1]
        self.dtype = accumulator(common_type(*(x for x in (p.x, p.residual) if x is not None)))
        self.kept = self.width if p.initial_state is None else p.initial_state.shape[2]
        tokens = torch.arange(length, device=p.x.device)
        cu_seqlens = torch.arange(2, device=p.x.device) * length
        if p.cu_seqlens is not None:
            cu_seqlens = p.cu_seqlens.long()
        sequence = torch.searchsorted(cu_seqlens, tokens, right=True) - 1
        self.real = (tokens < cu_seqlens[-1])[:, None]
        self.sequence = sequence.clamp(0, len(cu_seqlens) - 2)
        self.place = tokens + self.width * (sequence.relu() + 1)
        """Each token's place in `rows`."""
        self.counts = cu_seqlens.diff()
        self.starts = cu_seqlens[:-1] + self.width * (
            torch.arange(len(self.counts), device=p.x.device) + 1
        )
        size = length + self.width * len(cu_seqlens)
        self.rows = p.x.new_zeros(batch, size, channels, dtype=self.dtype)
        self.rows.index_copy_(1, self.place, self.tokens(p.x))
        if p.initial_state is not None:
            self.rows[:, self.window(self.starts)] = self.in_rows(p.initial_state)
        self.taps = p.weight.to(self.dtype).T.contiguous()
        self.z = self.rows.new_zeros(batch, length, channels)
        if p.bias is not None:
            self.z += p.bias.to(self.dtype)
        for tap in range(self.width):
            self.z.addcmul_(self.read_by(tap), self.taps[tap])

    def tokens(self, x: Tensor) -> Tensor:
        """`[B, T, D]`, with zeros past the last offset."""
        return x.to(self.dtype).contiguous().where(self.real, 0)

    def read_by(self, tap: int) -> Tensor:
        return self.rows.index_select(1, self.place - (self.width - 1 - tap))

    def window(self, ends: Tensor) -> Tensor:
        """The places of each sequence's state, when the tokens before `ends` have been read."""
        return ends[:, None] + torch.arange(-self.kept, 0, device=ends.device)

    def in_rows(self, states: Tensor) -> Tensor:
        return states.mT.unflatten(0, (len(self.rows), -1)).to(self.dtype)

    def states(self, rows: Tensor, ends: Tensor) -> Tensor:
        return rows[:, self.window(ends)].flatten(0, 1).mT


def _output(p: Convolution, x: _Padded) -> Tensor:
    y = x.z * x.z.sigmoid() if p.silu else x.z
    return x.tokens(y if p.residual is None else y + p.residual)


def _follow_parents(p: Convolution, x: _Padded, parents: Tensor, step: int) -> Tensor:
    """The states after each sequence's token `step` of a tree. It also corrects that token's z."""
    sequence = torch.arange(p.sequences, device=parents.device)
    row, due = sequence if p.cu_seqlens is None else 0 * sequence, step < x.counts
    # From −1 down, the nodes are the columns of the state, which stand before the tokens.
    nodes = [torch.zeros_like(sequence) + (x.counts - 1).clamp(max=step)]
    for _ in range(x.width - 1):
        node = nodes[-1]
        nodes.append(torch.where(node < 0, node - 1, parents[sequence, node.relu()]))
    window = x.rows[row[:, None], x.starts[:, None] + torch.stack(nodes[::-1], 1)]
    z = (window * x.taps).sum(1) + (0 if p.bias is None else p.bias.to(x.dtype))
    own = (x.place - x.starts[x.sequence] == step) & x.real[:, 0] & due[x.sequence]
    x.z = torch.where(own[:, None], z.view(len(x.z), -1, z.shape[1])[:, x.sequence], x.z)
    return window[:, x.width - x.kept :].mT


def convolve(p: Convolution, y: Tensor, final_state: Tensor | None, indices: PoolIndices) -> None:
    """`final_state` may be the initial one. With a pool, it is."""
    if indices.state_indices is None or final_state is None:
        x = _Padded(p)
        y.copy_(_output(p, x))
        if final_state is not None:
            final_state.copy_(x.states(x.rows, x.starts + x.counts))
        return
    requests = Requests(len(final_state), indices, sequence_lengths(p.x, p.cu_seqlens))
    x = _Padded(p._replace(initial_state=requests.read(final_state)))
    counts = x.counts.expand(p.sequences)
    if indices.state_indices.dim() == 1:
        requests.write(final_state, 0, x.states(x.rows, x.starts + x.counts), counts > 0)
    else:
        for step in range(min(requests.slots.shape[1], p.x.shape[1])):
            if requests.parents is None:
                states = x.states(x.rows, x.starts + x.counts.clamp(max=step + 1))
            else:
                states = _follow_parents(p, x, requests.parents, step)
            requests.write(final_state, step, states, step < counts)
    live, faulty = (
        f.view(len(y), -1)[:, x.sequence, None] for f in (requests.live, requests.faulty)
    )
    y.copy_(_output(p, x).where(live, 0).masked_fill(faulty & x.real, torch.nan))


def convolve_backward(
    p: Convolution, dy: Tensor, d_final_state: Tensor | None, grads: Convolution
) -> None:
    x = _Padded(p)
    dz = x.tokens(dy)
    if grads.residual is not None:
        grads.residual.copy_(dz)
    if p.silu:
        up = x.z.sigmoid()
        dz = x.tokens(dz * up * (1 + x.z * (1 - up)))
    if grads.bias is not None:
        grads.bias.copy_(dz.sum((0, 1)))
    d_rows = torch.zeros_like(x.rows)
    if d_final_state is not None:
        d_rows[:, x.window(x.starts + x.counts)] = x.in_rows(d_final_state)
    dz_rows = torch.zeros_like(x.rows).index_copy_(1, x.place, dz)
    for tap in range(x.width):
        back = x.width - 1 - tap
        grads.weight[:, tap] = (dz * x.read_by(tap)).sum((0, 1))
        d_rows[:, : d_rows.shape[1] - back].addcmul_(dz_rows[:, back:], x.taps[tap])
    grads.x.copy_(x.tokens(d_rows.index_select(1, x.place)))
    if grads.initial_state is not None:
        grads.initial_state.copy_(x.states(d_rows, x.starts))
