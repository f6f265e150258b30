"""The EVA rows: their inputs, their floor, and each contender's call."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from eva_ops import eva_agg, eva_attention, eva_prep_kv
from tests.benchmarks.rows import NINE_DOCUMENTS, Call, Contender, Tensors

UPSTREAM_FILES = ("eva_prep_kv_kernel.py", "eva_agg_kernel.py")


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    heads: int = 32
    head_size: int = 128
    window: int = 2048
    chunk: int = 16
    document_ends: tuple[int, ...] = ()

    def doc_ids(self, device: torch.device | str) -> Tensor:
        ends = torch.tensor(self.document_ends or [self.length], device=device)
        ids = torch.searchsorted(ends, torch.arange(self.length, device=device), right=True) + 1
        return ids.expand(self.batch, -1)

    def work(self) -> dict[str, tuple[float, float]]:
        """The least FLOPs and bytes. The backward has 5 matrix products to the forward's 2."""
        ids = self.doc_ids("cpu")[0].contiguous()
        query, start = torch.arange(self.length), torch.searchsorted(ids, ids)
        first = torch.maximum(query // self.window * self.window, start)
        pairs = int((query - first + 1 + first // self.chunk - start // self.chunk).sum())
        row = self.batch * self.heads * self.head_size
        flops, tensor = 4 * pairs * row, 2 * self.length * row
        return {"forward": (flops, 4 * tensor), "training": (3.5 * flops, 12 * tensor)}

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        torch.manual_seed(0)
        normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        rows = self.batch, self.length, self.heads, self.head_size
        q, k, v, d_out = (normal(rows).transpose(1, 2) for _ in range(4))
        pooling = 1, self.heads, 1, 1, self.head_size
        mu, phi = (normal(pooling) * self.head_size**-0.5 for _ in range(2))
        inputs = {"q": q, "k": k, "v": v, "mu": mu, "phi": phi}
        return {name: x.requires_grad_() for name, x in inputs.items()}, [d_out]

    def checked_part(self, x: Tensor) -> Tensor:
        return x[:, :2]

    def reference(self, inputs: Tensors) -> Call:
        return fused(self, inputs, backend="torch")

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        return {}

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        found: dict[str, Contender] = {"eva_attention": fused, "eva_prep_kv+eva_agg": composed}
        if peers:
            found["FlexAttention"] = flex
        if upstream and all((upstream / name).is_file() for name in UPSTREAM_FILES):
            found["EvaByte"] = functools.partial(evabyte, folder=upstream)
        return found


ROWS = {
    "E1": Row(1, 32768),
    "E2": Row(4, 8192),
    "E3": Row(1, 32768, document_ends=NINE_DOCUMENTS),
}


def fused(row: Row, inputs: Tensors, backend: Any = "auto") -> Call:
    doc_ids = row.doc_ids(inputs["q"].device) if row.document_ends else None
    options: dict[str, Any] = {"window_size": row.window, "chunk_size": row.chunk}
    return Call(
        lambda: eva_attention(*inputs.values(), **options, doc_ids=doc_ids, backend=backend), inputs
    )


def _dense_masks(row: Row, device: torch.device) -> list[Any]:
    """The pooling, window and chunk masks that stand for the row's documents."""
    if not row.document_ends:
        return [None] * 3
    ids = row.doc_ids(device)[0]
    of_chunk = ids[row.chunk - 1 :: row.chunk]
    of_window = ids.view(-1, row.window).repeat_interleave(row.window, dim=0)
    owners = of_chunk.repeat_interleave(row.chunk)[:, None], of_window, of_chunk
    hidden, window_mask, chunk_mask = (ids[:, None] != owner for owner in owners)
    # EvaByte's kernels leave causality to the masks.
    query = torch.arange(row.length, device=device)[:, None]
    window_mask |= torch.arange(row.window, device=device) > query % row.window
    earlier = query // row.window * row.window // row.chunk
    chunk_mask |= torch.arange(len(of_chunk), device=device) >= earlier
    return [x.expand(row.batch, 1, -1, -1) for x in (hidden, window_mask, chunk_mask)]


def composed(
    row: Row,
    inputs: Tensors,
    prep_kv: Callable[..., Any] = eva_prep_kv,
    agg: Callable[..., Tensor] = eva_agg,
) -> Call:
    """Two ops with dense masks, called as EvaByte calls them."""
    q, k, v, mu, phi = inputs.values()
    hidden, *masks = _dense_masks(row, q.device)

    def run() -> Tensor:
        summaries = prep_kv(k, v, mu, phi, hidden, None, row.chunk)
        return agg(q, k, v, *summaries, *masks, None, row.window, row.window // row.chunk)

    return Call(run, inputs)


def evabyte(row: Row, inputs: Tensors, folder: Path) -> Call:
    sys.path.insert(0, str(folder))
    prep, agg = (importlib.import_module(Path(name).stem) for name in UPSTREAM_FILES)
    if row.document_ends:
        # As shipped, its masked kernels overflow an H100's shared memory.
        shipped = agg._get_config
        vars(agg)["_get_config"] = lambda *key: (*shipped(*key)[:3], min(shipped(*key)[3], 2))
    return composed(row, inputs, prep.eva_prep_kv_func_triton, agg.eva_agg_func_triton)


def block_mask(sees: Callable[..., Tensor], queries: int, keys: int, device: Any) -> BlockMask:
    """`create_block_mask` in slabs of queries, since it holds a flag for every pair."""

    def slab(first: int) -> BlockMask:
        def shifted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return sees(batch, head, query + first, key)

        return create_block_mask(shifted, None, None, min(queries - first, 2048), keys, device)

    slabs = [slab(first) for first in range(0, queries, 2048)]
    fields = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    joined: dict[str, Any] = {
        name: torch.cat([getattr(x, name) for x in slabs], 2) for name in fields
    }
    return BlockMask.from_kv_blocks(**joined, mask_mod=sees, seq_lengths=(queries, keys))


def flex(row: Row, inputs: Tensors) -> Call:
    """FlexAttention over summaries and tokens that are already pooled and joined, untimed."""
    q, k, v, mu, phi = inputs.values()
    with torch.no_grad():
        hidden = _dense_masks(row, q.device)[0]
        pooled = eva_prep_kv(k, v, mu, phi, hidden, None, row.chunk, backend="torch")
        keys, values = (torch.cat(x, 2).requires_grad_() for x in zip(pooled, (k, v), strict=True))
    summaries, ids = pooled[0].shape[2], row.doc_ids(q.device)[0].contiguous()
    starts = torch.searchsorted(ids, ids, out_int32=True)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        first, token = query // row.window * row.window, key - summaries
        if not row.document_ends:
            return (key < first // row.chunk) | ((token >= first) & (token <= query))
        start = starts[query]
        summary = (key < first // row.chunk) & (key >= start // row.chunk)
        return summary | ((token >= first) & (token >= start) & (token <= query))

    blocks = block_mask(sees, row.length, keys.shape[2], q.device)
    attend: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    leaves = {"q": q, "keys": keys, "values": values}
    return Call(lambda: attend(q, keys, values, block_mask=blocks), leaves)
