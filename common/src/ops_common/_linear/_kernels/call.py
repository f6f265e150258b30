"""One call of a delta rule on the Triton backend: its sizes, its operands and its scans."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor

from ops_common._kernels.operands import aligned, operand, packed_operand, staged
from ops_common._linear._kernels.chunks import fill_chunk_table, find_chunks
from ops_common._linear._kernels.context_parallel import exchange
from ops_common._linear._kernels.prefill import PrefillKernels, PrefillTables
from ops_common._linear._kernels.segments import SplitPoints
from ops_common._linear._kernels.state_io import StateIO, state_operand, values_first
from ops_common._linear.batch_split import batch_part, batch_parts, scratch_like
from ops_common._linear.context_parallel import ContextParallel
from ops_common._linear.problem import Backward, Forward, inputs
from ops_common._linear.split import scan_shape
from ops_common._runtime.configs import Config, Table
from ops_common._runtime.sizes import block_width

_Call = TypeVar("_Call", bound="Call")


def by_head(*tensors: Tensor) -> list[Tensor]:
    """`[B, H, T, D]` views of `[B, T, H, D]` tensors."""
    return [x.transpose(1, 2) for x in tensors]


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _readable(p: Any, pooled: bool = False) -> Any:
    """The problem with its tensors laid out for the kernels. Usually nothing is copied."""
    tensors = {
        name: aligned(x) if x.dim() == 4 else x.contiguous()
        for name, x in inputs(p).items()
        if x is not None
    }
    return p._replace(
        **tensors, initial_state=p.initial_state if pooled else contiguous(p.initial_state)
    )


class Scan(NamedTuple):
    """What one launch of a scan reads and writes. In reverse, read "gradient of" before each."""

    values: Tensor
    """`[B, H, T, V]`: V, or in reverse dO."""
    h_in: Tensor | None
    """`[N, H, V, K]`: the state that each sequence's scan starts from."""
    h_split: Tensor
    """The state at each split point."""
    reverse: bool
    h_out: Tensor | None = None
    """The state that each sequence's scan ends with."""
    out: Tensor | None = None
    """`[B, H, T, V]`: O, or in reverse dV."""
    states: Tensor | None = None
    """Each chunk's incoming state, for the gradient kernels."""
    updates: Tensor | None = None
    """Each token's update U, likewise."""
    prefill: PrefillTables = PrefillTables()

    @property
    def first_pass(self) -> bool:
        """With no per-chunk results to write, it does step 1 of `segments`."""
        return self.out is None and self.states is None

    @property
    def finds_transitions(self) -> bool:
        """The backward reuses the forward's."""
        return self.first_pass and not self.reverse


class Call:
    """A rule's subclass adds what its own launchers need."""

    CONFIGS: ClassVar[Table]

    def __init__(self, p: Any, saved: Any, cp: ContextParallel | None) -> None:
        self.p, self.saved, self._cp = p, saved, cp
        self.q, self.k, self.v = by_head(p.q, p.k, p.v)
        self.batch, length = p.v.shape[:2]
        self.heads, self.key, self.value = int(p.v.shape[2]), int(p.k.shape[3]), int(p.v.shape[3])
        shape = scan_shape(p.k, p.v, sharded=cp is not None)._replace(
            batch_invariant=p.batch_invariant
        )
        self.chunks = find_chunks(self.batch, length, shape.chunk, saved)
        self.splits = SplitPoints(self.chunks, shape.split, cp.global_cu_seqlens if cp else None)
        self._splittable = shape.splittable
        # Tiles do not shrink for small heads. That keeps the number of tile shapes small enough to
        # test every one on a GPU.
        self.width = max(block_width(self.key), 64)
        self.segment_arguments = self.splits.arguments(self.heads)

    @classmethod
    @contextlib.contextmanager
    def forward(cls: type[_Call], call: Forward) -> Iterator[tuple[_Call, Scan]]:
        """The call, and the scan that writes its output. The body launches the rule's kernels."""
        x = cls(_readable(call.p, pooled=call.indices is not None), call.saved, call.cp)
        fill_chunk_table(x.p.cu_seqlens, x.saved, x.chunks.length, x.chunks.size)
        with staged(call.out) as buffers:
            (out,), h_out = by_head(*buffers), values_first(call.final_state, x.p.state_v_first)
            scan = x.forward_scan._replace(h_out=h_out, out=out)
            if call.indices is None and call.checkpoints is None:
                yield x, scan
            else:
                prefill = PrefillKernels(call, x.chunks)
                yield x, scan._replace(prefill=prefill.scan)
                prefill.finish(buffers[0], x.splits if x._splittable else None)
            x.chunks.clear_tail(out)

    @property
    def forward_scan(self) -> Scan:
        """With nothing to write yet."""
        h_in = values_first(self.p.initial_state, self.p.state_v_first)
        return Scan(self.v, h_in, self.saved.h_split, reverse=False)

    def config(self, kernel: str) -> Config:
        return self.CONFIGS.lookup(kernel, self.k.itemsize, self.key)

    def tokens(self, x: Tensor | None, config: Config, columns: int | None = None) -> Any:
        """An operand with a row for each token, whose tiles never reach into the next sequence."""
        make = operand if self.chunks.cu_seqlens is None else packed_operand
        return make(x, self.chunks.size, config.descriptors, columns or self.width)

    def segments(self, scan: Scan) -> int:
        """An upper bound on the segments that a scan takes, which sizes its grid."""
        if scan.first_pass:
            return self.splits.first_pass_segments
        return self.batch * self.splits.split.splits + self.chunks.sequences

    def state_io(self, scan: Scan, split_operand: Callable[[Tensor], Any]) -> StateIO:
        """`split_operand` makes the kernel's operand of `h_split` and of the transitions."""
        return StateIO(
            h_in=state_operand(scan.h_in),
            h_split=split_operand(scan.h_split),
            h_out=state_operand(scan.h_out),
            transitions=split_operand(self.saved.transitions) if scan.finds_transitions else None,
            pool_slots=scan.prefill.pool_slots,
            checkpoints=state_operand(scan.prefill.checkpoints),
            checkpoint_rows=scan.prefill.checkpoint_rows,
            every=scan.prefill.every,
        )

    def chain(self, scan: Scan) -> None:
        self.splits.chain(scan.h_split, self.saved.transitions, scan.reverse)

    def scan_segments(self: _Call, launch: Callable[[_Call, Scan], None], scan: Scan) -> None:
        """The three steps of `segments`. Other ranks' states come in between the first two."""
        if self._splittable:
            pool = PrefillTables(scan.prefill.pool_slots)
            launch(self, Scan(scan.values, scan.h_in, scan.h_split, scan.reverse, prefill=pool))
        if self._cp is not None:
            exchange(self._cp, self.splits, scan.h_split, self.saved.transitions, scan.reverse)
        if self._splittable:
            self.chain(scan)
        launch(self, scan)


class BackwardPart(NamedTuple):
    """The whole batch, or one half of it."""

    x: Any
    """The rule's `Call`."""
    scan: Scan
    """The reverse scan, which writes dV."""
    grads: Any
    """Those with four axes are aligned, and `[B, H, T, D]`."""
    own: Callable[[Any], Any]
    """Takes this part of a tensor of the whole batch."""


class BackwardParts:
    """A backward's parts, to go through in turn. The loop's body launches the rule's kernels."""

    def __init__(self, rule: type[Call], call: Backward) -> None:
        self.p, self.d_out = _readable(call.p), aligned(call.d_out)
        self._rule, self._call, self.count = rule, call, batch_parts(call._replace(p=self.p))

    def __iter__(self) -> Iterator[BackwardPart]:
        call, v_first = self._call, self.p.state_v_first
        d_final_state, dh_split = contiguous(call.d_final_state), scratch_like(call.saved.h_split)
        present = {name: x for name, x in inputs(call.grads).items() if x is not None}
        rows = {name: x for name, x in present.items() if x.dim() == 4}
        with staged(*rows.values()) as buffers:
            whole = call.grads._replace(**dict(zip(rows, by_head(*buffers), strict=True)))
            for index in range(self.count):
                own = functools.partial(batch_part, index=index, parts=self.count)
                x, grads = self._rule(own(self.p), own(call.saved), call.cp), own(whole)
                h_in, h_out = (
                    values_first(h, v_first) for h in (own(d_final_state), grads.initial_state)
                )
                (d_out,) = by_head(own(self.d_out))
                scan = Scan(d_out, h_in, dh_split, reverse=True, h_out=h_out, out=grads.v)
                yield BackwardPart(x, scan, grads, own)
                x.chunks.clear_tail(*(getattr(grads, n) for n, g in present.items() if g.dim() > 2))
