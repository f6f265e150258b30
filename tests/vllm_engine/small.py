"""A Qwen3.5 with random weights, and prompts for it.

Rounding can flip a greedy token between two correct kernels. So each prompt ends in tokens drawn
from a seed of its own, under which the best token always leads by a margin. After changing the
model or the prompts, `python -m tests.vllm_engine.small` finds new seeds for both sizes.
"""

import copy
import itertools
import random
from typing import NamedTuple

import torch

from tests.benchmarks.vllm_engine import qwen_config

VOCABULARY = 8
NEW_TOKENS = [14, 5, 9, 12, 14, 5]


class Size(NamedTuple):
    widths: dict
    dtype: str
    block: int
    """At least the tokens in a block of vLLM's prefix cache."""
    step: int
    """The most tokens in a step."""
    tolerance: float
    """Of a log-probability. Every margin is at least twice this."""
    seeds: list


INTERPRETED = Size(
    {
        "hidden_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
    *("float16", 128, 192, 0.02, [0, 0, 1, 4, 0, 1]),
)
REAL_HEADS = Size(
    {"hidden_size": 512, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    *("bfloat16", 544, 768, 0.08, [151, 3, 0, 133, 272, 5]),
)
SIZE = REAL_HEADS if torch.cuda.is_available() else INTERPRETED


def make_model(size):
    """The linear layers outweigh the rest, and decay slowly, so a lost state shows long after."""
    from transformers import Qwen3_5ForConditionalGeneration

    config = qwen_config(vocab_size=VOCABULARY, intermediate_size=64, **size.widths)
    model = Qwen3_5ForConditionalGeneration(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    gains = {"embed_tokens": 4, "o_proj": 0.2, "down_proj": 0.2, "out_proj": 2}
    for name, weight in sorted(model.named_parameters()):
        if weight.dim() > 1 and "visual" not in name:
            scale = gains.get(name.split(".")[-2], 1) * (3 / weight.shape[-1]) ** 0.5
            drawn = torch.randint(-127, 128, weight.shape, generator=generator) / 127
            weight.copy_((drawn * scale).to(getattr(torch, size.dtype)))
        elif name.endswith(("A_log", "dt_bias")):
            weight.fill_(-6 if name.endswith("A_log") else 1)
    return model


def _starts(size):
    """The third takes several steps. The last two share blocks with the two before them."""
    long, other = (random.Random(x).choices(range(VOCABULARY), k=3 * size.block) for x in (0, 1))
    two, one = long[: 2 * size.block], other[: size.block]
    return [long[-9:], [7], two + other[-60:], one + long[-5:], two + other[-3:], one]


def _ending(seed):
    """It holds every token, so that n-gram speculation always has a draft."""
    return random.Random(seed).sample(range(VOCABULARY), VOCABULARY)


def prompts(size):
    return [x + _ending(seed) for x, seed in zip(_starts(size), size.seeds, strict=True)]


def _is_clear(model, cache, tokens, count, margin):
    chosen = []
    for _ in range(count):
        out = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True)
        (best, second), (token, _) = out.logits[0, -1].topk(2)
        if best - second < margin:
            return False
        tokens = [int(token)]
        chosen += tokens
    return len(set(chosen)) > 2


def find_seeds(size):
    """By Hugging Face's model in float32, with room for vLLM's rounding."""
    model, margin = make_model(size), 3 * size.tolerance
    for start, count in zip(_starts(size), NEW_TOKENS, strict=True):
        cache = model(torch.tensor([start]), use_cache=True).past_key_values
        yield next(
            seed
            for seed in itertools.count()
            if _is_clear(model, copy.deepcopy(cache), _ending(seed), count, margin)
        )


if __name__ == "__main__":
    for each in (INTERPRETED, REAL_HEADS):
        print(list(find_seeds(each)))
