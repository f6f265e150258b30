import math

import pytest
import torch

from eva_ops import eva_prep_kv


def test_values_worked_by_hand(backend, device):
    k = torch.tensor([0.0, 2.0, 5.0], device=device).view(1, 1, 3, 1)
    v = torch.tensor([10.0, 20.0, 30.0], device=device).view(1, 1, 3, 1)
    # k·mu is 0 and ln 3, so the weights are 1/4 and 3/4. k·phi - k²/2 is 0 and 2 ln 2, times 1/2.
    mu, phi = (torch.tensor([[x]], device=device) for x in (math.log(3) / 2, 1 + math.log(2)))
    rfa_k, rfa_v = eva_prep_kv(k, v, mu, phi, None, 0.5, 2, backend=backend)
    assert rfa_k.flatten().tolist() == pytest.approx([1.5, 5])
    assert rfa_v.flatten().tolist() == pytest.approx([50 / 3, 30])


@pytest.mark.parametrize("chunk", [1, 3, 16, 100, 256])
def test_chunk_sizes(check, example, chunk):
    check("eva_prep_kv", example("eva_prep_kv", length=290).replace(chunksize=chunk))


def test_no_mask_and_a_shared_mask(check, example):
    call = example("eva_prep_kv", batch=2)
    check("eva_prep_kv", call.replace(mask=None))
    check("eva_prep_kv", call.replace(mask=call.arguments["mask"][:1]))


def test_hidden_tokens_count_for_nothing_even_as_nan(backend, example):
    arguments = example("eva_prep_kv", length=12).arguments
    arguments["mask"][:] = False
    arguments["mask"][:, :, 3:8] = True
    leaves = [arguments[name] for name in ("k", "v", "param_mu", "param_phi")]
    for x in leaves[:2]:
        x[:, :, 3:8] = torch.nan
    for x in leaves:
        x.requires_grad_()
    outputs = eva_prep_kv(**arguments, backend=backend)
    grads = torch.autograd.grad(sum(x.sum() for x in outputs), leaves)
    assert all(x.isfinite().all() for x in (*outputs, *grads))
    assert not any(x[:, :, 1].any() for x in outputs)
    assert not any(x[:, :, 3:8].any() for x in grads[:2])


def test_huge_logits(check, example):
    call = example("eva_prep_kv")
    check("eva_prep_kv", call.replace(k=call.arguments["k"] + 12))


@pytest.mark.parametrize("spread", [0.1, 0.02])
def test_nearly_equal_tokens(check, example, spread):
    """dmu and dphi are then small differences of large terms."""
    call = example("eva_prep_kv", torch.bfloat16, length=256, key=64).replace(chunksize=16)
    alike = {n: call.arguments[n][:, :, :1] + spread * call.arguments[n] for n in "kv"}
    check("eva_prep_kv", call.replace(**alike))
