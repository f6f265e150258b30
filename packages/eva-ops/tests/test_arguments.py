import pytest
import torch

import eva_ops
from eva_ops import compat


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def mask(*shape):
    return zeros(*shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("eva_attention", {"window_size": 50}, ValueError, "multiple of chunk_size 4, got 50"),
        ("eva_attention", {"window_size": 0}, ValueError, "window_size must be from 1"),
        ("eva_attention", {"window_size": 48.0}, TypeError, "window_size must be an integer"),
        ("eva_attention", {"chunk_size": 257}, ValueError, "chunk_size .* 256, got 257"),
        ("eva_attention", {"q": zeros(1, 3, 100, 32)}, ValueError, "multiple of k's 2, got 3"),
        ("eva_attention", {"q": zeros(1, 0, 100, 32)}, ValueError, "multiple of k's 2, got 0"),
        ("eva_attention", {"k": zeros(1, 2, 100, 16)}, ValueError, r"k must .* 100, 32\], got"),
        ("eva_attention", {"v": zeros(1, 1, 100, 32)}, ValueError, "v must have shape"),
        ("eva_attention", {"mu": zeros(1, 32)}, ValueError, r"mu must .* \[2, 32\], got \[1, 32\]"),
        ("eva_attention", {"phi": zeros(2, 1, 1, 1, 32)}, ValueError, "phi must have shape"),
        ("eva_attention", {"doc_ids": zeros(1, 100)}, TypeError, "doc_ids .* integer or bool"),
        ("eva_attention", {"doc_ids": mask(100)}, ValueError, "doc_ids must have shape"),
        (
            "eva_attention",
            {"doc_ids": mask(1, 100), "cu_seqlens": torch.tensor([0, 100])},
            ValueError,
            "doc_ids or cu_seqlens",
        ),
        ("eva_agg", {"rfa_v": None}, ValueError, "None for rfa_v only"),
        ("eva_agg", {"rfa_v": zeros(1, 2, 24, 32)}, ValueError, "rfa_v must have shape"),
        ("eva_agg", {"chunks_per_window": 128}, ValueError, "divide window_size 48, got 128"),
        ("eva_agg", {"window_mask": mask(1, 1, 100, 100)}, ValueError, "window_mask must have"),
        ("eva_agg", {"window_mask": zeros(1, 1, 100, 48)}, TypeError, "window_mask .* bool"),
        ("eva_agg", {"chunk_mask": mask(1, 1, 100, 24)}, ValueError, "each of the 25 summaries"),
        ("eva_agg", {"chunk_mask": mask(1, 2, 100, 25)}, ValueError, "chunk_mask must have"),
        ("eva_prep_kv", {"chunksize": None}, TypeError, "chunksize must be an integer, got None"),
        ("eva_prep_kv", {"mask": mask(3, 1, 100, 1)}, ValueError, "mask must have shape"),
    ],
)
def test_bad_arguments(example, device, name, changes, error, message):
    changes = {n: x.to(device) if torch.is_tensor(x) else x for n, x in changes.items()}
    with pytest.raises(error, match=message):
        getattr(eva_ops, name)(**example(name, heads=2).replace(**changes).arguments)


def test_compat_takes_evabytes_positional_calls(example):
    arguments = example("eva_attention", torch.bfloat16, heads=2).arguments
    q, k, v = (arguments[name].requires_grad_() for name in "qkv")
    mu, phi = (arguments[name].view(1, 2, 1, 1, 32) for name in ("mu", "phi"))
    summaries = compat.eva_prep_kv_func_triton(k, v, mu, phi, None, 32**-0.5, 4)
    out = compat.eva_agg_func_triton(q, k, v, *summaries, None, None, 32**-0.5, 48, 12)
    torch.testing.assert_close(out, eva_ops.eva_attention(**arguments))
    assert out.requires_grad

    detached = compat.triton_eva_prep_kv_fwd(k, v, mu, phi, None, None, 4)
    torch.testing.assert_close(detached, summaries)
    assert not any(x.requires_grad for x in detached)
