"""Under a decay as mild as RWKV-7's, later tokens change no bit of earlier outputs.

On Hopper, bfloat16 with keys of 64 runs the Gluon twins.
"""

import math

import pytest
import torch

from ops_common.testing._accuracy import measure, require
from ops_common.testing._op import Op

CASES = pytest.mark.parametrize(
    ("decay", "dtype", "key"),
    [
        ("log", torch.bfloat16, 64),
        ("logit", torch.bfloat16, 64),
        ("loglog", torch.bfloat16, 64),
        ("log", torch.bfloat16, 128),
        ("logit", torch.float16, 64),
        ("loglog", torch.float32, 32),
    ],
    ids=str,
)


def arguments_of(op, decay, dtype, key, seed=0):
    arguments = op.example(dtype, seed, length=96, key=key).replace(decay=decay).arguments
    logit = arguments["r"].flip(1).float() + 4 * seed
    gk = -math.exp(-0.5) * logit.sigmoid()
    w = {"log": gk, "loglog": gk.neg().log(), "logit": logit}[decay]
    return arguments | {"w": w.to(dtype), "scale": 0.3}


@CASES
def test_later_tokens_change_no_earlier_bit(rwkv7, decay, dtype, key):
    arguments, others = (arguments_of(rwkv7, decay, dtype, key, seed) for seed in range(2))
    expected = rwkv7.call(**arguments)[0]
    for t in 1, 20, 67:
        changed = {n: torch.cat([arguments[n][:, :t], others[n][:, t:]], 1) for n in "rwkvab"}
        found = rwkv7.call(**arguments | changed)[0]
        assert torch.equal(found[:, :t], expected[:, :t])
        assert not torch.equal(found[:, t], expected[:, t])


@CASES
def test_a_prefix_gives_the_same_bits(device, decay, dtype, key):
    op = Op("chunk_rwkv7", "triton", device, dtype)
    arguments = arguments_of(op, decay, dtype, key)
    expected = op.call(**arguments)[0]
    for t in 3, 20, 66:
        found = op.call(**arguments | {n: arguments[n][:, :t] for n in "rwkvab"})[0]
        assert torch.equal(found, expected[:, :t])


@pytest.mark.parametrize("key", [48, 100])
def test_a_lone_tokens_score_may_cancel(rule, key):
    """q·k is far smaller than its terms, so any rounding of the factors would show."""
    example = rule.example(length=1, key=key).replace(initial_state=None)
    q, k, gk = (example.arguments[name].float() for name in ("q", "k", "gk"))
    q -= 0.99 * k * (q * k).sum() / k.square().sum()
    example = example.replace(q=q.bfloat16(), gk=(20 * gk).bfloat16())
    require(measure(rule.run(example), rule.reference, example))


@pytest.mark.parametrize("key", [64, 128])
def test_a_strong_gate_at_the_anchor(rule, key):
    """Each chunk's total is mild. The weakest of these gates leaves the chunk mild too."""
    example = rule.example(length=70, heads=3, key=key)
    gk = torch.full_like(example.arguments["gk"], -0.02)
    gk[:, ::64, :, ::2] = torch.tensor([-7.0, -9.0, -70.0], device=rule.device)[:, None]
    rule.check(example.replace(gk=gk))
