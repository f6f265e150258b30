"""Telling every layer of a model where a packed batch's documents are.

Transformers marks them with `cu_seq_lens_q`, `seq_idx` or `position_ids`. The linear layers never
see the positions. The attention masks read nothing else, and only where there is neither a cache
nor a padding mask. So a packed call is rewritten, once, into a form that both kinds obey.

Documents are `[B, T]` ids, and a new one starts wherever the id changes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._checks import OFFSETS, check_shape, check_type
from ops_common._sequences import own_offsets

NO_CACHE = (
    "a packed batch cannot have a cache, which holds one sequence for each row; "
    "pass use_cache=False and no past_key_values"
)

_POSITIONAL = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
)


def named_documents(rows: Tensor, seq_idx: Any, offsets: Any) -> Tensor | None:
    """The documents of `rows [B, T, …]`, if either is given. Offsets run on from row to row."""
    batch, length = rows.shape[:2]
    if seq_idx is not None:
        check_type("seq_idx", seq_idx, OFFSETS)
        check_shape("seq_idx", seq_idx, "B, T", [batch, length])
        return seq_idx.to(rows.device)
    if offsets is None:
        return None
    check_type("cu_seq_lens_q", offsets, OFFSETS)
    check_shape("cu_seq_lens_q", offsets, "N + 1", [None])
    tokens = torch.arange(batch * length, dtype=torch.int32, device=rows.device)
    offsets = own_offsets(offsets if offsets.is_cpu else offsets.to(rows.device), tokens[None])
    return torch.bucketize(tokens, offsets, out_int32=True, right=True).view(batch, length)


def _text_positions(rows: Tensor, positions: Tensor | None) -> Tensor | None:
    """Qwen3.5 also takes three planes of image positions, with or without the text's first."""
    if positions is not None and positions.dim() == 3:
        positions = positions[0] if positions.shape[0] == 4 else None
    return None if positions is None else positions.to(rows.device).expand(rows.shape[:2])


def _restarted(rows: Tensor, positions: Tensor | None, first: Tensor) -> Tensor:
    """`positions` with the text's counted from 0 in each document, as the attention masks need."""
    index = torch.arange(rows.shape[1], device=rows.device).expand(rows.shape[:2])
    text = _text_positions(rows, positions)
    text = index if text is None else text
    text = text - text.gather(1, (index * first).cummax(1).values)
    if positions is None or positions.dim() == 2:
        return text
    return torch.cat([text[None], positions[-3:].to(text.device).expand(3, *text.shape)])


def _any(breaks: Tensor) -> bool:
    """Whether a call that has a cache or a padding mask to lose is packed after all."""
    if not torch.compiler.is_compiling():
        return bool(breaks.any())
    torch._assert_async(
        ~breaks.any(),
        "under torch.compile, packing by position_ids needs use_cache=False and no attention_mask",
    )
    return False


def _packed_call(call: dict[str, Any], caches_by_default: bool) -> dict[str, Any] | None:
    """The keywords to call the model with instead, or None if the call is not packed."""
    rows = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if rows is None:
        return None
    documents = named_documents(rows, call.get("seq_idx"), call.get("cu_seq_lens_q"))
    if call.get("past_key_values") is not None:
        if documents is not None:
            raise ValueError(NO_CACHE)
        return None

    positions, mask = call.get("position_ids"), call.get("attention_mask")
    padding = None
    if isinstance(mask, Tensor) and mask.dim() == 2:
        padding, mask = mask.to(rows.device) == 0, None
    if documents is not None:
        breaks = documents.diff() != 0
    elif (text := _text_positions(rows, positions)) is None:
        return None
    else:
        breaks = text.diff() != 1
        if padding is not None:
            breaks = breaks & ~(padding[:, 1:] | padding[:, :-1])
        caches = caches_by_default if call.get("use_cache") is None else call["use_cache"]
        if (caches or padding is not None) and not _any(breaks):
            return None
    if call.get("use_cache"):
        raise ValueError(NO_CACHE)

    if padding is not None:  # It becomes documents of its own.
        breaks = breaks | (padding[:, 1:] != padding[:, :-1])
    first = torch.nn.functional.pad(breaks, (1, 0))
    if documents is not None or padding is not None:
        positions = _restarted(rows, positions, first)
    return call | {
        "seq_idx": first.cumsum(1, dtype=torch.int32),
        "position_ids": positions,
        "attention_mask": mask,
        "use_cache": False,
    }


def packing_call(model: Any) -> Callable[..., Any]:
    """A `__call__` for the class `model`, which holds the decoder layers."""

    def __call__(self: Any, *args: Any, **keywords: Any) -> Any:
        call = dict(zip(_POSITIONAL, args, strict=False)) | keywords
        packed = _packed_call(call, self.config.use_cache)
        if packed is None:
            return super(model, self).__call__(*args, **keywords)
        return super(model, self).__call__(**packed)

    return __call__
