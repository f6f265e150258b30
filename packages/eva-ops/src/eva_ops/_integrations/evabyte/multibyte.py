"""`multi_byte_generate` on draft trees.

The model's loop still drafts bytes and chooses a path. These replace its steps on the cache.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from eva_ops._integrations.evabyte import graphs
from eva_ops._integrations.evabyte.cache import ModelCache
from eva_ops._integrations.evabyte.generation import real_bytes, refuse_right_padding
from ops_common._integrations.patch import Method


def after_prompt(self: Any, cache: ModelCache) -> ModelCache:
    """The model would pool a window that the prompt has just filled, as `eva_decode` has done."""
    return cache


def tree_parents(
    self: Any, taken: int, drafts: Tensor, parents: Tensor | None, ancestors: Tensor, cache: Any
) -> tuple[Tensor, Tensor]:
    """The loop gives the first result to the layers as their mask, and the second back to us."""
    if parents is None:
        # The nodes come in order of depth, so a node's parent is its last ancestor.
        numbers = torch.arange(1, ancestors.shape[-1] + 1, device=ancestors.device)
        parents = (ancestors[0].tril(-1).long() * numbers).amax(2) - 1
    return parents, parents


def accept_path(self: Any, cache: ModelCache, paths: Tensor, best: Tensor, taken: int) -> Any:
    nodes = nn.functional.pad(paths[best, :taken], (0, paths.shape[1] - taken), value=-1)
    graphs.accept(cache, nodes[None])
    for index in cache.eva_caches:
        cache.advance(index, taken)
    return cache


def guard_candidates(original: Method) -> Method:
    """Wrap the function that spells each path, which pads the short ones with byte 0.

    Where the model predicts byte 0, the loop would accept that padding, which was never scored.
    """

    def candidates(drafts: Any, logits: Any, tree: Any, paths: Tensor, **options: Any) -> Any:
        nodes, spelled = original(drafts, logits, tree, paths, **options)
        return nodes, spelled.masked_fill(paths < 0, -1)

    return candidates


def _pad_id(model: Any) -> int:
    ids = model.generation_config.pad_token_id, model.generation_config.eos_token_id, 0
    chosen = next(x for x in ids if x is not None)
    return int(chosen[0] if isinstance(chosen, (list, tuple)) else chosen)


def row_by_row(original: Method) -> Method:
    """Wrap `multi_byte_generate`, which takes one row and no mask."""
    signature = inspect.signature(original)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        call = bound.arguments
        prompts, max_length = call["input_ids"], call.get("max_length")
        real = real_bytes(call.pop("attention_mask", None), prompts)
        refuse_right_padding(real)
        rows, taken = [], []
        for b, prompt in enumerate(prompts):
            call["input_ids"] = alone = (prompt if real is None else prompt[real[b]])[None]
            if max_length is not None:
                call["max_length"] = max_length - (len(prompt) - alone.shape[1])
            out = original(*bound.args, **bound.kwargs)
            if call.get("return_acc_lengths"):
                out, lengths = out
                taken.append(lengths)
            rows.append(torch.cat([prompt, out[0, alone.shape[1] :]]))
        out = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_pad_id(self))
        if call.get("return_acc_lengths"):
            return out, taken[0] if len(rows) == 1 else taken
        return out

    return generate
