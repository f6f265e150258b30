"""`eva_decode` and its cache. The contract suite covers a single prompt."""

import copy
import dataclasses
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from eva_ops import EvaCache, _reference, eva_attention, eva_decode
from eva_ops._configs import TABLE
from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects, offline_cases


class Stream:
    """Tokens for a cache to take a piece at a time."""

    def __init__(
        self, device, backend, length, dtype=torch.float32, batch=2, heads=1, group=2, key=24,
        value=40, window=12, chunk=4, max_len=None, seed=0,
    ):  # fmt: skip
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype)

        self.q = normal(batch, length, heads * group, key).transpose(1, 2)
        self.k, self.v = normal(batch, heads, length, key), normal(batch, heads, length, value)
        self.parameters = normal(heads, key) * key**-0.5, normal(heads, key) * key**-0.5
        self.backend, self.mask = backend, None
        self.sizes = {"window_size": window, "chunk_size": chunk}
        self.cache = EvaCache(
            batch, heads, key, value_dim=value, max_len=max_len or length, dtype=dtype,
            device=device, **self.sizes,
        )  # fmt: skip

    def hide(self, mask):
        """Skipped tokens hold NaN."""
        self.mask = mask.to(self.q.device)
        for x in self.q, self.k, self.v:
            x.masked_fill_(~self.mask[:, None, :, None], torch.nan)

    def piece(self, start, stop):
        return [x[:, :, start:stop] for x in (self.q, self.k, self.v)]

    def feed(self, *cuts, function=eva_decode):
        return torch.cat(
            [
                function(
                    *self.piece(a, b), *self.parameters, self.cache, backend=self.backend,
                    attention_mask=None if self.mask is None else self.mask[:, a:b],
                )
                for a, b in itertools.pairwise(cuts)
            ],
            2,
        )  # fmt: skip

    def expected(self):
        wide = [x.cpu().double() for x in (self.q, self.k, self.v, *self.parameters)]
        mask = None if self.mask is None else self.mask.cpu()
        return _reference.eva_decode(*wide, self.cache, attention_mask=mask)

    def check(self, out, expected=None):
        """Each token on its own too, since one wrong token is lost in a long sequence."""
        expected = self.expected() if expected is None else expected
        tolerance = TOLERANCES[self.q.dtype][0]
        assert relative_error(out, expected) < tolerance
        errors = (out.to(expected) - expected).norm(dim=3)
        assert (errors <= 3 * tolerance * expected.norm(dim=3)).all()


@pytest.fixture
def stream(device, backend):
    return lambda length, **options: Stream(device, backend, length, **options)


def test_prefill_then_decode_equals_one_long_call(stream, dtype):
    x = stream(72, dtype=dtype)
    x.check(x.feed(0, 21, 22, 23, 24, 25, 25, 39, 70, 71, 72))
    assert x.cache.positions.tolist() == [72, 72]


@given(data=st.data())
def test_any_pieces_masks_and_windows(device, backend, data):
    chunk = data.draw(st.sampled_from([1, 3, 8]))
    window = chunk * data.draw(st.sampled_from([1, 2, 5, 11]))
    cuts = [
        0,
        *itertools.accumulate(data.draw(st.lists(st.integers(1, 40), min_size=2, max_size=4))),
    ]
    x = Stream(device, backend, cuts[-1], group=1, window=window, chunk=chunk)
    if share := data.draw(st.sampled_from([0, 0.3, 0.8])):
        x.hide(torch.rand(2, cuts[-1], generator=torch.Generator().manual_seed(0)) > share)
    x.check(x.feed(*cuts))


def test_left_padding_and_idle_rows(stream):
    x = stream(48, batch=3, dtype=torch.bfloat16)
    mask = torch.arange(48) >= torch.tensor([[0], [29], [41]])
    mask[0, 42] = False
    x.hide(mask)
    x.check(x.feed(0, 40, 41, 42, 43, 48))
    assert x.cache.positions.tolist() == [47, 19, 7]


def test_many_query_heads_and_splits(stream):
    x = stream(150, batch=1, heads=2, group=5, window=70, chunk=1)
    x.check(x.feed(0, 133, 134, 145, 150))


@pytest.fixture
def training_forwards(monkeypatch):
    """The lengths of the prompts that go to the training forward, as where it has a twin."""
    from eva_ops._kernels.decode import prompt
    from ops_common._runtime.plans import opaque

    lengths, lookup, attend = [], TABLE.lookup, prompt.attend

    def spy(x, out, lse):
        opaque(lambda length: lengths.append(length))(x.q.shape[2])
        attend(x, out, lse)

    if not torch.cuda.is_available():
        monkeypatch.setattr(TABLE, "lookup", lambda *x: dataclasses.replace(lookup(*x), gluon=True))
    elif not lookup("eva.forward", 2, 40).gluon:
        pytest.skip("this card has no twin")
    monkeypatch.setattr(prompt, "attend", spy)
    return lengths


@pytest.mark.parametrize("window", [12, 64])
def test_an_empty_cache_takes_its_prompt_as_training_does(device, training_forwards, window):
    x = Stream(device, "triton", 50, torch.bfloat16, batch=1, window=window)
    x.cache._keys[..., :24] = x.cache._values[..., :40] = torch.nan
    x.cache = copy.deepcopy(x.cache)
    x.check(x.feed(0, 30, 50))
    x.cache.reset()
    x.feed(0, 18)
    assert training_forwards == [30, 18]


@pytest.mark.parametrize("route", ["masked", "inference", "alias", "traced", "compiled"])
def test_a_cache_is_not_taken_for_empty_after_any_use(device, training_forwards, route):
    x = Stream(device, "triton", 20, torch.bfloat16, batch=1, group=1)

    def step(*tokens, cache=x.cache, **options):
        return eva_decode(*tokens, *x.parameters, cache, backend="triton", **options)

    if route == "masked":
        step(*x.piece(0, 2), attention_mask=torch.ones(1, 2, dtype=torch.bool, device=device))
    elif route == "inference":
        with torch.inference_mode():
            step(*x.piece(0, 2))
    else:
        torch.compiler.reset()
        if route == "alias":
            step(*x.piece(0, 2), cache=copy.copy(x.cache))
        elif route == "traced":
            make_fx(lambda q, k, v: step(q, k, v))(*x.piece(0, 2))
        else:
            with torch.inference_mode():
                torch.compile(step, fullgraph=True, backend="aot_eager")(*x.piece(0, 2))
        x.cache = copy.copy(x.cache)
        x.cache.reset()
        x.cache._positions.data.fill_(2)  # as a CUDA graph's replay does, unseen by the host
    x.check(x.feed(2, 20), x.expected()[:, :, 2:])
    assert training_forwards == []


def test_a_window_longer_than_the_cache(stream):
    x = stream(21, window=2**24)
    x.check(x.feed(0, 19, 20, 21))
    assert x.cache.nbytes < 2**15


@pytest.mark.parametrize("rows", [1, [1], torch.tensor([1]), torch.tensor([False, True])], ids=str)
def test_a_reset_row_starts_afresh_and_the_other_goes_on(stream, rows):
    x = stream(50, group=1)
    expected = x.expected()
    x.k[1, :, :28] = x.v[1, :, :28] = torch.nan
    x.feed(0, 28)
    x.cache.reset(rows)
    assert x.cache.positions.tolist() == [28, 0]
    expected[1:, :, 28:] = eva_attention(
        *(t[1:].cpu().double() for t in x.piece(28, 50)),
        *(t.cpu() for t in x.parameters),
        **x.sizes,
    )
    x.check(x.feed(28, 29, 49, 50), expected[:, :, 28:])


def test_a_reset_that_cannot_read_its_indices_ignores_padding(device):
    torch.compiler.reset()
    x = Stream(device, "torch", 3, batch=3)
    x.feed(0, 3)
    reset = torch.compile(x.cache.reset, fullgraph=True, backend="aot_eager")
    reset(torch.tensor([1, -1, 7], device=device))
    assert x.cache.positions.tolist() == [3, 0, 3]


def test_a_cache_made_in_inference_mode_serves_outside_it(stream):
    x = stream(5)
    with torch.inference_mode():
        x.cache = EvaCache(2, 1, 24, value_dim=40, max_len=5, device=x.q.device, **x.sizes)
        x.feed(0, 2)
    x.cache.reset()
    x.check(x.feed(0, 5))


@pytest.mark.gpu
def test_nothing_makes_the_host_wait(stream):
    x = stream(42, dtype=torch.bfloat16, key=32, value=32)
    x.hide(torch.arange(42) >= torch.tensor([[0], [7]]))
    torch.use_deterministic_algorithms(False)
    first = x.feed(0, 40, 41, 42)
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.cache.reorder([1, 0])
        x.cache.reset([0, 1])
        again = x.feed(0, 40, 41, 42)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, first)
    x.check(again)


def test_a_reset_cache_repeats_itself(stream):
    x = stream(20, batch=1)
    first = x.feed(0, 19, 20)
    x.cache.reset()
    assert torch.equal(x.feed(0, 19, 20), first)


def test_reordered_rows_carry_their_history(stream):
    x = stream(33, batch=3, group=1)
    x.hide(torch.arange(33) >= torch.tensor([[0], [5], [13]]))
    x.feed(0, 30)
    address = x.cache._keys.data_ptr()
    x.cache.reorder([2, 0, 0])
    for t in x.q, x.k, x.v:
        t[:, :, :30] = t[[2, 0, 0], :, :30]
    x.mask = x.mask[[2, 0, 0]]
    x.check(x.feed(30, 33), x.expected()[:, :, 30:])
    assert x.cache._keys.data_ptr() == address


def contents(cache):
    return [x.clone() for x in (cache._keys[:, :, :-1], cache._values[:, :, :-1], cache.positions)]


@pytest.mark.parametrize("masked", [False, True])
def test_running_past_max_len_is_refused_and_changes_nothing(stream, masked, device):
    if masked and device != "cpu":
        pytest.skip("the host does not read a GPU's mask")
    x = stream(30, max_len=24)
    x.mask = torch.ones(2, 30, dtype=torch.bool) if masked else None
    x.feed(0, 22)
    before = contents(x.cache)
    with pytest.raises(ValueError, match=r"max_len of 24, got .*25"):
        x.feed(22, 25)
    torch.testing.assert_close(contents(x.cache), before, rtol=0, atol=0)
    x.check(x.feed(22, 24), x.expected()[:, :, 22:24])


@pytest.mark.parametrize("length", [3, 40])
def test_a_row_that_overruns_unseen_gives_nan_and_the_others_are_served(
    stream, length, monkeypatch
):
    """The host does not read a GPU's positions."""
    monkeypatch.setattr("eva_ops._ops.decode._refuse_overrun", lambda p: None)
    x = stream(44 + length, max_len=45)
    x.hide(torch.arange(44 + length) >= torch.tensor([[0], [41]]))
    x.feed(0, 44)
    before = contents(x.cache)
    out = x.feed(44, 44 + length)
    assert out[0].isnan().all()
    x.check(out[1:], x.expected()[1:, :, 44:])
    for old, new in zip(before, contents(x.cache), strict=True):
        assert torch.equal(new[0], old[0])
    assert x.cache.positions.tolist() == [44, 3 + length]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_made_in_inference_mode_serves_outside_it(stream, duplicate):
    x = stream(20)
    x.feed(0, 15)
    with torch.inference_mode():
        x.cache = duplicate(x.cache)
    x.check(x.feed(15, 16, 20), x.expected()[:, :, 15:])
    x.cache.reorder([1, 0])
    x.cache.reset()
    assert not x.cache.positions.any()


def test_a_wider_cache_and_autocast(stream, device):
    x = stream(20)
    with torch.autocast(device, torch.bfloat16):
        out = x.feed(0, 19, 20)
    x.q, x.k, x.v = (t.bfloat16() for t in (x.q, x.k, x.v))
    assert out.dtype == torch.bfloat16
    x.check(out)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_backward_is_refused(stream, compiled):
    torch.compiler.reset()
    x = stream(3)
    x.parameters[0].requires_grad_()
    options = {"fullgraph": True, "backend": "aot_eager", "disable": not compiled}
    out = x.feed(0, 3, function=torch.compile(eva_decode, **options))
    assert not x.cache._keys.requires_grad
    with pytest.raises(NotImplementedError, match="eva_attention"):
        out.sum().backward()


@torch.inference_mode()
def test_a_compiled_function_may_make_the_cache_or_checkpoint_its_use(device):
    torch.compiler.reset()
    x, options = Stream(device, "torch", 3), {"fullgraph": True, "backend": "aot_eager"}
    sizes = {"value_dim": 40, "max_len": 3, "device": device, **x.sizes}

    def checkpointed(*args, **named):
        return checkpoint(lambda: eva_decode(*args, **named), use_reentrant=False)

    x.check(x.feed(0, 3, function=torch.compile(checkpointed, **options)))
    x.cache = torch.compile(lambda: EvaCache(2, 1, 24, **sizes), **options)()
    x.cache.reset()
    x.check(x.feed(0, 3))


@pytest.mark.parametrize("masked", [False, True])
def test_it_compiles_whole(stream, device, masked):
    torch.compiler.reset()
    x = stream(26, batch=1)
    if masked:
        x.hide(torch.arange(26)[None] > 2)
    compiler = "aot_eager" if device == "cpu" else "inductor"
    function = torch.compile(eva_decode, fullgraph=True, dynamic=True, backend=compiler)
    x.check(x.feed(0, 22, 23, 24, 25, 26, function=function))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_a_cuda_graph_replays_across_windows_and_resets(stream, tokens):
    torch.use_deterministic_algorithms(False)
    x = stream(120, dtype=torch.bfloat16, window=16, key=32, value=48)
    x.hide(torch.arange(120) >= torch.tensor([[0], [7]]))
    inputs, mask = [t.clone() for t in x.piece(0, tokens)], x.mask[:, :tokens].clone()
    options = {"attention_mask": mask, "backend": x.backend}
    eva_decode(*inputs, *x.parameters, copy.deepcopy(x.cache), **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = eva_decode(*inputs, *x.parameters, x.cache, **options)
    for _ in range(2):
        x.cache.reset()
        outputs = []
        for start in range(0, 120, tokens):
            torch._foreach_copy_(inputs, x.piece(start, start + tokens))
            mask.copy_(x.mask[:, start : start + tokens])
            graph.replay()
            outputs.append(out.clone())
        x.check(torch.cat(outputs, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("masked", [False, True])
def test_evabytes_window_on_this_gpu(dtype, width, masked):
    """Against the PyTorch backend in float64, which the other tests tie to the reference."""
    sizes = {"heads": 3, "key": width, "value": width, "window": 2048, "chunk": 16}
    x = Stream("cuda", "triton", 6200, dtype, **sizes)
    if masked:
        x.hide((torch.arange(6200) >= torch.tensor([[0], [777]])) & (torch.arange(6200) % 999 != 5))
    tensors = [t.double() for t in (x.q, x.k, x.v, *x.parameters)]
    cache = EvaCache(2, 3, width, max_len=6200, dtype=torch.float64, device="cuda", **x.sizes)
    cuts = 0, 2500, *range(4080, 4110), 6140, 6156, 6200
    out = x.feed(*cuts)
    x.check(out, eva_decode(*tensors, cache, attention_mask=x.mask, backend="torch"))
    x.cache.reset()
    assert torch.equal(x.feed(*cuts), out)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_small_ragged_case(masked):
    """For compute-sanitizer."""
    x = Stream("cuda", "triton", 333, torch.bfloat16, key=100, value=100, window=144)
    if masked:
        x.hide(torch.arange(333) >= torch.tensor([[0], [77]]))
    x.check(x.feed(0, 140, 141, 150, 332, 333))


OFFLINE = offline_cases(TABLE, ["plain", "masked"])


@pytest.mark.offline
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    """One prompt compiles the kernels for any other, whether or not its cache is empty."""
    dtype = {2: torch.bfloat16, 4: torch.float32}[itemsize]
    x = Stream("cpu", "triton", 50, dtype, key=width, value=width, window=32)
    x.mask = torch.ones(2, 50, dtype=torch.bool) if variant == "masked" else None
    with compiling_for(card) as kernels:
        x.feed(0, 48, 50)
    twin = variant == "plain" and TABLE.tier(card).entries[itemsize, width]["eva.forward"].gluon
    assert len({kernel.name for kernel in kernels}) == 5 + twin
    assert defects(kernels, card) == []


@pytest.mark.offline
def test_new_lengths_compile_no_new_kernels():
    x = Stream("cpu", "triton", 5000, torch.bfloat16)

    def kernels_for(*lengths):
        with compiling_for(CARDS[2]) as kernels:
            for length in lengths:
                x.cache.reset()
                x.feed(0, length)
        return {kernel.hash for kernel in kernels}

    assert kernels_for(1, 100) == kernels_for(2, 15, 16, 17, 48, 128, *range(131, 5000, 333))


SIZES = {"window_size": 8, "chunk_size": 4, "max_len": 20}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: EvaCache(2, 1, 300, **SIZES), ValueError, "head_dim .* 300"),
        (lambda: EvaCache(2.0, 1, 16, **SIZES), TypeError, "batch .* 2.0"),
        (lambda: EvaCache(2, 1, 16, **SIZES | {"chunk_size": 3}), ValueError, "multiple"),
        (lambda: EvaCache(2, 1, 16, **SIZES | {"max_len": 0}), ValueError, "max_len .* 0"),
        (lambda: EvaCache(2, 1, 16, **SIZES, dtype=torch.int8), TypeError, "dtype .*int8"),
        (lambda: EvaCache(2, 1, 16, **SIZES).reset(2), ValueError, r"rows .* 0 to 1, got \[2\]"),
        (lambda: EvaCache(2, 1, 16, **SIZES).reset([0.5]), TypeError, "rows .*float"),
        (lambda: EvaCache(2, 1, 16, **SIZES).reset([True]), ValueError, "rows .* shape"),
        (lambda: EvaCache(2, 1, 16, **SIZES).reorder([0]), ValueError, "indices .* shape"),
        (lambda: EvaCache(2, 1, 16, **SIZES).reorder([0, -1]), ValueError, "indices .*-1"),
    ],
)
def test_bad_arguments_to_a_cache(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("cache", "error", "message"),
    [
        (None, TypeError, "cache must be an EvaCache"),
        (EvaCache(3, 1, 16, **SIZES), ValueError, r"k must .*cache's.*\[3, 1"),
        (EvaCache(2, 1, 16, value_dim=8, **SIZES), ValueError, r"v must .*cache's.*8\]"),
        (EvaCache(2, 1, 16, **SIZES, dtype=torch.bfloat16), TypeError, "float32, got .*bfloat16"),
        (EvaCache(2, 1, 16, **SIZES, device="meta"), ValueError, "cache must be on cpu"),
    ],
)
def test_a_cache_that_does_not_fit(cache, error, message):
    x = torch.ones(2, 1, 3, 16)
    with pytest.raises(error, match=message):
        eva_decode(x, x, x, x[0, :, 0], x[0, :, 0], cache)


def test_a_cache_on_a_gpu_is_static_for_cuda_graphs():
    """Fake tensors reach this branch with no GPU."""
    with FakeTensorMode():
        cache = EvaCache(1, 2, 16, window_size=8, chunk_size=2, max_len=40, device="cuda")
    assert cache._keys._dynamo_static_input_type
