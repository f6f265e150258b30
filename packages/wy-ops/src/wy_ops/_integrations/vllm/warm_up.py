"""Steps that reach every prefill kernel, so that none is compiled while requests wait."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from wy_ops._integrations.vllm import releases


def _step(
    lengths: list[int], decodes: int, offset: int, device: torch.device
) -> GDNAttentionMetadata:
    """Every request is padding. The last has a checkpoint after `offset` tokens, unless it is 0."""
    offsets = [0] * (len(lengths) - 1) + [offset]
    cu_seqlens, on_device, slots = (
        torch.tensor(x, dtype=torch.int32, device=device)
        for x in ([0, *itertools.accumulate(lengths)], offsets, [NULL_BLOCK_ID] * len(lengths))
    )
    resuming = torch.zeros_like(slots, dtype=torch.bool)
    step = GDNAttentionMetadata(
        num_prefills=len(lengths) - decodes,
        num_prefill_tokens=sum(lengths) - decodes,
        num_decodes=decodes,
        num_decode_tokens=decodes,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=sum(lengths),
        has_initial_state=resuming,
        non_spec_query_start_loc=cu_seqlens,
        non_spec_state_indices_tensor=slots,
        prefill_query_start_loc=cu_seqlens[decodes:] - decodes,
        prefill_state_indices=slots[decodes:],
        prefill_has_initial_state=resuming[decodes:],
    )
    if offset:
        step.checkpoint = releases.Checkpoint(on_device, slots, offsets, lengths)
    return step


def made_up_steps(tokens: Tensor, requests: int, every: int) -> Iterator[GDNAttentionMetadata]:
    """Few and many requests take different kernels, and many prefills take the most memory."""
    for count in sorted({min(x, requests, len(tokens)) for x in (2, requests)}):
        lengths = [1] * (count - 1) + [len(tokens) - count + 1]
        yield _step(lengths, count - 1, 0, tokens.device)
        yield _step(lengths, 0, every if every <= lengths[-1] else 0, tokens.device)
