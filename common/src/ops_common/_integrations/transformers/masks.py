"""What an `attention_mask` says about padding and documents, in each form that a model takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ops_common._integrations.transformers.values import require

# An additive mask hides a key with anything from -1e4 down, which bfloat16 rounds towards zero.
_HIDDEN = -1e3


def _dense(mask: BlockMask) -> Tensor:
    batch, heads, queries, keys = mask.shape
    blocks = mask.to_dense().bool()
    rows, columns = mask.BLOCK_SIZE
    listed = blocks.repeat_interleave(rows, 2)[:, :, :queries].repeat_interleave(columns, 3)
    allowed = create_mask(mask.mask_mod, batch, heads, queries, keys, blocks.device)
    return allowed & listed[..., :keys]


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


class Mask:
    """The part of `attention_mask` that concerns the tokens `rows [B, T, …]`.

    Attributes:
        real: `[B, T]`, False at padding. None if there is no mask.
        ids: `[B, T]` tensors, each of which changes where a document starts.
    """

    def __init__(self, given: Any, rows: Tensor, cache: Any) -> None:
        self.real: Tensor | None = None
        self.ids: list[Tensor] = []
        self._squares: list[tuple[str, Tensor]] = []
        for kind, mask in given.items() if isinstance(given, dict) else [("", given)]:
            # A sliding layer's cache forgets, so its columns do not count from the first token.
            if mask is not None and not (kind == "sliding_attention" and cache is not None):
                self._read(kind, _dense(mask) if isinstance(mask, BlockMask) else mask, rows, cache)

    def _read(self, kind: str, mask: Any, rows: Tensor, cache: Any) -> None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"attention_mask must hold tensors, got {type(mask).__name__}")
        batch, length = rows.shape[:2]
        mask = mask.detach().to(rows.device)
        if mask.dim() == 4:
            real = self._read_square(kind, mask, rows, cache)
        elif kind == "indexed_attention":
            # Qwen4's running count of tokens: it stands at padding and jumps at a document.
            steps = mask[..., -length - 1 :].diff().expand(batch, length)
            real = steps > 0
            self.ids.append((steps > 1).cumsum(1))
        elif mask.dim() == 2 and mask.shape[0] in (1, batch) and mask.shape[1] >= length:
            ids = mask[:, -length:].expand(batch, length)
            real = ids != 0
            if mask.dtype != torch.bool:
                require(ids >= 0, "a 2-D attention_mask must hold 0 for padding and ids from 1 up")
                self.ids.append(ids.ceil() if ids.is_floating_point() else ids)
        else:
            raise ValueError(
                f"attention_mask must be [B, T] = [{batch}, {length}] or 4-D, "
                f"got {list(mask.shape)}"
            )
        self.real = real if self.real is None else self.real & real

    def _read_square(self, kind: str, mask: Tensor, rows: Tensor, cache: Any) -> Tensor:
        batch, length = rows.shape[:2]
        rule = "a 4-D attention_mask must be bool, or additive with 0 where a key is visible"
        if mask.is_floating_point():
            # Ones and zeros would be added to the scores, and hide nothing.
            require((mask.amax() != 1) | (mask.amin() != 0), f"{rule}, got values from 0 to 1")
        elif mask.dtype != torch.bool:
            raise TypeError(f"{rule}, got {mask.dtype}")
        if mask.shape[3] != length:
            past = 0 if cache is None else cache.get_seq_length()
            columns = torch.arange(length, device=mask.device) + past
            mask = mask.index_select(3, columns.clamp(max=mask.shape[3] - 1))
        mask = mask.expand(batch, -1, length, length)
        self._squares.append((kind, mask))
        sees = _visible(mask).any(1)
        # Left padding may be shown every key, to keep its softmax finite.
        return sees.diagonal(0, 1, 2) & ~(sees.all(2) & ~sees[:, -1])

    def cuts(self, previous: Tensor) -> list[Tensor]:
        """For each 4-D mask, the tokens that do not see the token at `previous [B, T]`."""
        return [
            ~_visible(mask.take_along_dim(previous[:, None, :, None], 3)).any(1).squeeze(2)
            for _, mask in self._squares
        ]

    def require_blocks(self, previous: Tensor, window: int | None) -> None:
        """Refuse a 4-D mask that says more than where the documents and the padding are."""
        if self.real is None:
            return
        index = torch.arange(previous.shape[1], device=previous.device)
        for (kind, mask), cuts in zip(self._squares, self.cuts(previous), strict=True):
            ids = (cuts & self.real).cumsum(1)
            block = (ids[:, :, None] == ids[:, None]) & (index[:, None] >= index)
            if kind == "sliding_attention" and window is not None:
                block = block & (index[:, None] < index + window)
            shown = mask if mask.dtype == torch.bool else mask == 0
            right = torch.where(block[:, None], shown, ~_visible(mask))
            require(
                right | ~(self.real[:, :, None] & self.real[:, None])[:, None],
                "cannot read this 4-D attention_mask as packed documents: each token must see all "
                "the earlier tokens of its document and no others, as the linear layers do",
            )


def without_ids(given: Any) -> Any:
    """The mask with every id as 1, since transformers multiplies the hidden states by it."""
    if isinstance(given, dict) and "linear_attention" in given:
        return given | {"linear_attention": without_ids(given["linear_attention"])}
    if isinstance(given, Tensor) and given.dim() == 2 and given.dtype != torch.bool:
        return given.clamp(max=1)
    return given
