"""Finding a packed batch's documents, however the call marks them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._integrations.transformers.masks import Mask
from ops_common._integrations.transformers.values import readable, require
from ops_common._runtime.checks import IDS, OFFSETS, check_shape, check_type

NO_CACHE = (
    "a packed batch cannot have a cache, which holds one sequence for each row; "
    "pass use_cache=False and no cache or past_key_values"
)

OFFSET_NAMES = ("cu_seq_lens_q", "cu_seqlens", "cu_seq_lens_k")

# Other libraries' marks, which transformers' models take and ignore.
_UNREAD = (
    "cu_doc_lens",
    "doc_ids",
    "doc_lens",
    "document_ids",
    "packed_seq_lengths",
    "packed_seq_params",
    "segment_ids",
    "seq_lengths",
    "seq_lens",
)


class Documents(NamedTuple):
    """Each run of padding counts as a document too."""

    first: Tensor
    """`[B, T]`, True at each one's first token."""
    ids: Tensor
    """`[B, T]` int32, counted from 0 through the rows end to end."""
    offsets: Tensor
    """`[N + 1]` int32, through the rows end to end."""


def _previous(real: Tensor) -> Tensor:
    """For each token, the index of the last real one before it in its row, or -1."""
    index = torch.arange(real.shape[1], device=real.device)
    return torch.nn.functional.pad(index.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)


def _ids_from_offsets(name: str, offsets: Any, real: Tensor) -> Tensor:
    check_type(name, offsets, OFFSETS)
    check_shape(name, offsets, "N + 1", [None])
    if offsets.shape[0] == 0:
        raise ValueError(f"{name} must hold at least the offset 0, got an empty tensor")
    offsets = offsets.to(real.device).contiguous()
    require(
        (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= real.numel()),
        f"{name} must start at 0, never decrease and end within the batch's tokens",
    )
    # Offsets that end at the number of real tokens skip the padding.
    counted = real.flatten().cumsum(0)
    index = torch.arange(real.numel(), device=real.device)
    index = torch.where(offsets[-1] == counted[-1], counted - 1, index).view(real.shape)
    # What a lone row has left over is one more document.
    covered = (index < offsets[-1]) | ~real | (real.all() & (real.shape[0] == 1))
    ids = torch.bucketize(index, offsets, right=True)
    lowest = ids.masked_fill(~real, offsets.shape[0] + 1).amin(1)
    highest = ids.masked_fill(~real, -1).amax(1).cummax(0).values
    require(
        covered.all() & (lowest[1:] > highest[:-1]).all(),
        f"{name} must cover the rows end to end, with no document in two rows. If it skips "
        "padding, give that padding in attention_mask",
    )
    return ids


def _planes(positions: Tensor, rows: Tensor) -> Tensor:
    """`[planes, B, T]`. Qwen takes three planes for images, or four with the text's first."""
    planes = positions if positions.dim() == 3 else positions[None]
    planes = planes[:1] if planes.shape[0] == 4 else planes
    if planes.shape[-1] != rows.shape[1]:
        raise ValueError(
            f"position_ids must have {rows.shape[1]} tokens, got shape {list(positions.shape)}"
        )
    return planes.to(rows.device).expand(planes.shape[0], *rows.shape[:2])


def _numbered(first: Tensor, most: int | None) -> Documents:
    """`most` bounds the number of documents, for a graph that has no other way to count them."""
    ids = first.flatten().cumsum(0, dtype=torch.int32) - 1
    if readable(first) or (most is None and torch.compiler.is_compiling()):
        count: Any = first.sum().item()
        torch._check(count >= 1)
    elif most is None:
        raise ValueError(
            "a packed batch in a CUDA graph needs cu_seq_lens_q and no attention_mask, "
            "since its documents cannot be counted"
        )
    else:
        count = most
        require(ids[-1] < most, "seq_idx marks more documents than cu_seq_lens_q")
    wanted = torch.arange(count + 1, dtype=torch.int32, device=first.device)
    return Documents(first, ids.view(first.shape), torch.searchsorted(ids, wanted, out_int32=True))


def find_documents(
    rows: Tensor,
    call: dict[str, Any],
    cache: Any = None,
    window: int | None = None,
    may_assume: bool = True,
) -> Documents | None:
    """The documents of `rows [B, T, …]`, or None if no row has more than one.

    Args:
        call: the keywords that may mark them.
        window: that of the sliding layers.
        may_assume: whether the caller loses nothing if a plain batch is taken as packed. A compiled
            function cannot tell the two apart by `position_ids`.
    """
    seq_idx, positions = call.get("seq_idx"), call.get("position_ids")
    names = [name for name in OFFSET_NAMES if call.get(name) is not None]
    named = seq_idx is not None or bool(names)
    if named and cache is not None:
        raise ValueError(NO_CACHE)
    if rows.shape[1] < 2 or rows.shape[0] == 0:
        return None
    if not named and positions is None:
        for name in _UNREAD:
            if call.get(name) is not None:
                raise ValueError(
                    f"{name} is not read: mark documents by seq_idx, cu_seq_lens_q or position_ids"
                )
    mask = Mask(call.get("attention_mask"), rows, cache)
    if not named and positions is None and mask.real is None:
        return None

    real = rows.new_ones(rows.shape[:2], dtype=torch.bool) if mask.real is None else mask.real
    previous = _previous(real)
    follows, previous = real & (previous >= 0), previous.clamp(min=0)
    labels, marks = list(mask.ids), mask.cuts(previous)
    if seq_idx is not None:
        check_type("seq_idx", seq_idx, IDS)
        check_shape("seq_idx", seq_idx, "B, T", [*rows.shape[:2]])
        labels.append(seq_idx.to(rows.device))
    elif names:
        labels.append(_ids_from_offsets(names[0], call[names[0]], real))
    elif positions is not None:
        # Within an image, each token is further on than the last in at least one plane.
        planes = _planes(positions, rows)
        marks.append((planes <= planes.gather(2, previous.expand_as(planes))).all(0))
    marks += [ids != ids.gather(1, previous) for ids in labels]
    if not marks:
        return None
    starts = torch.stack(marks).any(0) & follows

    if readable(starts):
        if not starts.any():
            return None
    elif not named and not (may_assume and mask.real is None and torch.compiler.is_compiling()):
        require(
            ~starts,
            "in a compiled function or a CUDA graph, mark packed documents by cu_seq_lens_q",
        )
        return None
    mask.require_blocks(previous, window)
    if cache is not None:
        raise ValueError(NO_CACHE)

    edges = torch.nn.functional.pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    if mask.real is not None:
        require(
            starts | ~(edges & follows),
            "attention_mask has padding inside a packed document; pad only between documents",
        )
    most = call[names[0]].shape[0] if names and mask.real is None else None
    return _numbered(starts | edges, most)
