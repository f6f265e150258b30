"""Draft trees: `eva_decode(parents=…)`, `cache.accept` and `cache.room`."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eva_ops import EvaCache, _reference, eva_decode
from eva_ops._configs import STEP_TABLE
from ops_common.testing._accuracy import TOLERANCES
from ops_common.testing._offline import CARDS, compiling_for, defects, offline_cases

# Nodes 0 and 4 are roots. The longest path is 0, 1, 3, 5.
SMALL = [-1, 0, 0, 1, -1, 3]


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


def random_tree(nodes, seed=0):
    draws = torch.rand(nodes, generator=torch.Generator().manual_seed(seed))
    return [int(x * (node + 1)) - 1 for node, x in enumerate(draws)]


class Rows:
    """A cache, and in float64 the tokens that each of its rows should hold."""

    def __init__(
        self, device, backend, lengths, dtype=torch.float32, heads=1, group=2, key=24, value=40,
        window=12, chunk=4, max_len=100, scale=None,
    ):  # fmt: skip
        self.generator = torch.Generator().manual_seed(0)
        self.device, self.dtype, self.batch = device, dtype, len(lengths)
        self.shapes = (heads * group, key), (heads, key), (heads, value)
        self.pooling = [self.normal(heads, key) * key**-0.5 for _ in range(2)]
        self.options = {"backend": backend, "scale": scale}
        self.sizes = {"window_size": window, "chunk_size": chunk}
        self.cache = EvaCache(
            self.batch, heads, key, value_dim=value, max_len=max_len, dtype=dtype, device=device,
            **self.sizes,
        )  # fmt: skip
        tokens = self.tokens(max(lengths))
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        # The PyTorch backend is quicker than the interpreter, and fills the same cache.
        options = {"attention_mask": real.to(device), "scale": scale, "backend": "torch"}
        eva_decode(*tokens, *self.pooling, self.cache, **options)
        self.history = [self.wide(tokens, b, range(n)) for b, n in enumerate(lengths)]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def tokens(self, n):
        return [self.normal(self.batch, n, *shape).transpose(1, 2) for shape in self.shapes]

    def wide(self, tokens, b, index):
        return [x[b : b + 1, :, list(index)].cpu().double() for x in tokens]

    def extended(self, b, tokens, path):
        pairs = zip(self.history[b], self.wide(tokens, b, path), strict=True)
        return [torch.cat(pair, 2) for pair in pairs]

    def assert_last_of(self, sequence, out):
        """The summaries are the reference's, and one query is then a plain softmax."""
        q, k, v = sequence
        window, chunk = self.sizes.values()
        edge = (q.shape[2] - 1) // window * window
        scale = self.options["scale"] or q.shape[3] ** -0.5
        pooling = (x.cpu().double() for x in self.pooling)
        pooled = _reference.eva_prep_kv(
            k[:, :, :edge], v[:, :, :edge], *pooling, None, scale, chunk
        )
        k, v = (torch.cat([x, y[:, :, edge:]], 2)[0] for x, y in zip(pooled, (k, v), strict=True))
        expected = _reference._attend(q[0, :, -1], k, v, scale)
        error = (out.cpu().double() - expected).norm() / expected.norm()
        assert error < TOLERANCES[self.dtype][0]

    def room(self, b):
        length, window = self.history[b][0].shape[2], self.sizes["window_size"]
        return min(window - length % window, self.cache.max_len - length)

    def call(self, tokens, function=eva_decode, **options):
        tensors = {n: torch.as_tensor(x, device=self.device) for n, x in options.items()}
        return function(*tokens, *self.pooling, self.cache, **self.options | tensors)

    def check_tree(self, out, parents, mask=None, rows=None):
        for b in rows or range(self.batch):
            for node in range(out.shape[2]):
                path = path_to(parents[b], node) if mask is None or mask[b][node] else None
                if path and len(path) <= self.room(b):
                    self.assert_last_of(self.extended(b, self.drafts, path), out[b, :, node])
                else:
                    assert not out[b, :, node].any()

    def score(self, parents, function=eva_decode):
        self.drafts, before = self.tokens(len(parents[0])), contents(self.cache)
        out = self.call([x.clone() for x in self.drafts], function, parents=parents)
        assert_same(contents(self.cache), before)
        assert self.cache.room.tolist() == [self.room(b) for b in range(self.batch)]
        self.check_tree(out, parents)

    def took(self, paths):
        self.history = [self.extended(b, self.drafts, path) for b, path in enumerate(paths)]
        assert self.cache.positions.tolist() == [x[0].shape[2] for x in self.history]

    def accept(self, paths, function=None):
        width = max(map(len, paths)) + 1
        nodes = torch.tensor([[*path, *[-1] * width][:width] for path in paths], device=self.device)
        assert (function or self.cache.accept)(nodes).tolist() == list(map(len, paths))
        self.took(paths)

    def go_on(self, n=13):
        """Append enough tokens to pass a window's edge, and so read the newest summaries."""
        self.drafts = self.tokens(n)
        out = self.call(self.drafts)
        for b in range(self.batch):
            for t in {0, n - 1}:
                self.assert_last_of(self.extended(b, self.drafts, range(t + 1)), out[b, :, t])
        self.took([range(n)] * self.batch)


def contents(cache):
    return [x.clone() for x in (cache._keys[:, :, :-1], cache._values[:, :, :-1], cache.positions)]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def rows(device, backend):
    return lambda *lengths, **options: Rows(device, backend, lengths, **options)


@pytest.fixture
def unread(monkeypatch):
    """As on a GPU, where the host reads neither the parents nor the paths."""
    for name in "_refuse_bad_parents", "_refuse_bad_paths":
        monkeypatch.setattr(f"eva_ops._ops.drafts.{name}", lambda *args: None)


def test_nodes_get_what_their_paths_would(rows, dtype):
    x = rows(14, 22, dtype=dtype, scale=0.3)
    x.score([SMALL, SMALL])
    x.accept([[0, 1, 3, 5], [0, 2]])
    x.go_on(7)


@settings(max_examples=max(5, settings().max_examples // 3))
@given(data=st.data())
def test_any_trees_paths_and_windows(device, backend, data):
    chunk = data.draw(st.sampled_from([1, 3, 4]))
    window = chunk * data.draw(st.sampled_from([3, 1, 7]))
    lengths = data.draw(st.lists(st.integers(0, 45), min_size=2, max_size=2))
    x = Rows(device, backend, lengths, group=1, window=window, chunk=chunk)
    n = data.draw(st.sampled_from([5, 1, 18]))
    back = st.lists(st.sampled_from([1, 1, 2, 5, 17]), min_size=n, max_size=n)
    parents = [[max(t - d, -1) for t, d in enumerate(data.draw(back))] for _ in lengths]
    x.score(parents)
    leaves = [n - 1 - data.draw(st.integers(0, n)) for _ in lengths]
    x.accept([path_to(parents[b], leaves[b])[: x.room(b)] for b in range(2)])
    x.options["backend"] = "torch"
    x.go_on(window + 1)


def test_the_reference_on_an_empty_cache(rows):
    x = rows(0, window=3, chunk=1)
    tokens, options = x.tokens(6), {"parents": [SMALL], "attention_mask": [[1, 1, 0, 1, 1, 1]]}
    expected = _reference.eva_decode(
        *(t.cpu().double() for t in (*tokens, *x.pooling)),
        x.cache,
        **{name: torch.tensor(value) for name, value in options.items()},
    )
    assert expected[0, 0].any(1).tolist() == [True, True, False, True, True, False]
    assert (x.call(tokens, **options).cpu() - expected).norm() < 1e-4 * expected.norm()


def test_a_tree_of_many_tiles_that_outgrows_its_space(rows):
    x = rows(75, group=1, key=16, value=16, window=70, chunk=1, max_len=200)
    x.score([SMALL])
    parents = [*random_tree(120), *range(119, 129)]
    x.score([parents])
    x.accept([path_to(parents, 129)])
    x.go_on(1)


def test_room_stops_at_max_len(rows):
    x = rows(24, 22, 0, max_len=24)
    assert x.cache.room.tolist() == [0, 2, 12]
    x.score([SMALL] * 3)
    x.accept([[], [0, 1], [4]])


def test_masked_nodes_and_other_branches_may_hold_anything(rows):
    x = rows(14, 3, 5)
    x.drafts = x.tokens(6)
    mask = [[1, 1, 1, 1, 0, 0], [0] * 6, [1] * 6]
    parents = [[-1, 0, 0, 1, 99, -7], [5] * 6, SMALL]
    for t in x.drafts:
        t[0, :, 4:] = t[1] = torch.nan
    x.drafts[2][2, :, 1, 7] = torch.inf
    out = x.call(x.drafts, parents=parents, attention_mask=mask)
    assert out[2, 0].isnan().all(1).tolist() == [False, True, False, True, False, True]
    out[2, :, 1::2], mask[2][1::2] = 0, [0] * 3
    x.check_tree(out, parents, mask)
    x.accept([[0, 1, 3], [], [0, 2]])
    x.go_on(1)


def test_parents_and_nodes_in_other_forms(rows, device):
    x = rows(14, 7, group=1)
    tokens, wide = x.tokens(6), torch.tensor([SMALL] * 2, device=device)
    first, twin = x.call(tokens, parents=wide), copy.deepcopy(x.cache)
    spaced = torch.tensor(SMALL, dtype=torch.int32, device=device).repeat_interleave(2)[1::2]
    mask = torch.full((6, 2), 256, dtype=torch.int16).T
    assert_same(x.call(tokens, parents=spaced.expand(2, -1), attention_mask=mask), first)
    for t in *tokens, spaced, *x.pooling:
        t.zero_()  # the cache has copies
    x.cache.accept(torch.tensor([[0, 4], [1, -1]], dtype=torch.int32).T)
    twin.accept([[0, 1], [4, -1]])
    assert x.cache.positions.tolist() == [16, 8]
    assert_same(contents(x.cache), contents(twin))


def test_no_nodes_and_no_path(rows):
    x = rows(5, 6)
    x.score([SMALL] * 2)
    assert x.cache.accept([[], []]).tolist() == [0, 0]
    assert x.call(x.tokens(0), parents=torch.zeros(2, 0, dtype=torch.long)).shape == (2, 2, 0, 40)
    x.accept([[], []])


BAD_PARENTS = {
    "itself": ([-1, 1, 0], [1, 1, 1]),
    "later": ([2, -1, 0], [1, 1, 1]),
    "negative": ([-1, 0, -2], [1, 1, 1]),
    "wide": ([-1, 0, 2**32], [1, 1, 1]),
    "masked": ([-1, 0, 1], [1, 0, 1]),
}


@pytest.mark.parametrize(("parents", "mask"), BAD_PARENTS.values(), ids=BAD_PARENTS)
def test_a_bad_parent_gives_nan_and_the_other_rows_are_served(rows, unread, parents, mask):
    x = rows(14, 7, group=1)
    x.drafts, trees = x.tokens(3), [parents, [-1, 0, 1]]
    out = x.call(x.drafts, parents=trees, attention_mask=[mask, [1, 1, 1]])
    assert out[0].isnan().all()
    x.check_tree(out, trees, rows=[1])
    assert x.cache.accept([[parents.index(-1)], [0]]).tolist() == [0, 1]
    x.took([[], [0]])


@pytest.mark.parametrize(("parents", "mask"), BAD_PARENTS.values(), ids=BAD_PARENTS)
def test_on_the_cpu_a_bad_parent_raises_and_keeps_the_last_tree(parents, mask):
    x = Rows("cpu", "torch", [14])
    x.score([SMALL])
    with pytest.raises(ValueError, match=r"parents must .* of row 0"):
        x.call(x.tokens(3), parents=[parents], attention_mask=[mask])
    x.accept([[0, 1, 3]])
    x.go_on()


BAD_PATHS = {
    "no root": ([1, 3, -1, -1], "path"),
    "no child": ([0, 3, -1, -1], "path"),
    "repeated": ([0, 0, -1, -1], "path"),
    "gap": ([0, -1, 4, -1], "path"),
    "late": ([-1, 0, -1, -1], "path"),
    "negative": ([0, -2, -1, -1], "path"),
    "unscored": ([0, 6, -1, -1], "path"),
    "wide": ([0, 2**32 + 1, -1, -1], "path"),
    "deep": ([0, 1, 3, 5], "room"),
}


def test_a_bad_path_changes_nothing_and_the_other_rows_are_served(rows, unread):
    paths = [path for path, _ in BAD_PATHS.values()]
    x = rows(*[9] * (len(paths) + 1), group=1, key=16, value=16)
    backend, x.options["backend"] = x.options["backend"], "torch"
    x.call(x.tokens(7), parents=[[*SMALL, 0]] * x.batch)  # it leaves a node 6 behind
    x.drafts, x.options["backend"] = x.tokens(6), backend
    x.call(x.drafts, parents=[SMALL] * x.batch)
    before = contents(x.cache)
    assert x.cache.accept([*paths, [0, 1, 3, -1]]).tolist() == [0] * len(paths) + [3]
    assert_same([t[:-1] for t in contents(x.cache)], [t[:-1] for t in before])
    x.took([[]] * len(paths) + [[0, 1, 3]])


@pytest.mark.parametrize(("path", "message"), BAD_PATHS.values(), ids=BAD_PATHS)
def test_on_the_cpu_a_bad_path_raises_and_changes_no_row(path, message):
    x = Rows("cpu", "torch", [3, 9])
    x.score([SMALL] * 2)
    before = contents(x.cache)
    with pytest.raises(ValueError, match=rf"nodes must be .*{message}.* in row 1"):
        x.cache.accept([[0, 1, -1, -1], path])
    assert_same(contents(x.cache), before)
    x.accept([[0, 1], [4]])


def test_a_row_that_has_changed_takes_no_path(rows, unread):
    x = rows(2, 0, 2, 2, group=1)
    x.score([[-1, 0]] * 4)
    x.cache.accept([[0], [-1], [-1], [-1]])
    x.cache.reset(1)
    x.call(x.tokens(1), attention_mask=[[0], [0], [1], [0]])
    assert x.cache.accept([[0, 1]] * 4).tolist() == [0, 0, 0, 2]
    assert x.cache.positions.tolist() == [3, 0, 3, 4]


def test_on_the_cpu_a_second_accept_raises():
    x = Rows("cpu", "torch", [2])
    x.score([SMALL])
    x.accept([[0]])
    with pytest.raises(ValueError, match="changed since"):
        x.cache.accept([[0]])


def test_drafts_follow_reorder_reserve_and_copies(device):
    x = Rows(device, "torch", [14, 7])
    with torch.inference_mode():
        x.score([SMALL, [-1, 0, 1, 2, 3, 4]])
        x.cache = pickle.loads(pickle.dumps(copy.deepcopy(x.cache)))
    x.cache.reorder([1, 0])
    x.cache.reserve(200)
    x.history.reverse()
    x.drafts = [t.flip(0) for t in x.drafts]
    x.accept([[0, 1, 2, 3, 4], [0, 2]])
    x.go_on()


def test_a_cache_pickled_before_it_had_drafts(device):
    x = Rows(device, "torch", [14, 7])
    names = "_window_size _chunk _max_len _window _keys _values _positions _least"
    state = {name: getattr(x.cache, name) for name in names.split()}
    x.cache = EvaCache.__new__(EvaCache)
    x.cache.__setstate__(state | {"_sizes": (2, 1, 24, 40, 12, 4, 100)})
    x.go_on(1)
    x.score([SMALL] * 2)
    x.accept([[0, 1], [4]])


def test_it_compiles_whole(rows, device):
    torch.compiler.reset()
    x = rows(14, 7, group=1)
    x.pooling[0].requires_grad_()
    compiler = "aot_eager" if device == "cpu" else "inductor"
    options = {"fullgraph": True, "dynamic": True, "backend": compiler}
    x.score([SMALL] * 2, torch.compile(eva_decode, **options))
    x.accept([[0, 1], [4]], torch.compile(x.cache.accept, **options))
    assert not any(t.requires_grad for t in x.cache._drafts)
    x.go_on(1)


@pytest.mark.parametrize("compiled", [False, True])
def test_drafts_that_a_graph_holds_never_move(monkeypatch, compiled):
    torch.compiler.reset()
    x = Rows("cpu", "torch", [3])
    function = torch.compile(eva_decode, fullgraph=True, backend="eager", disable=not compiled)
    with monkeypatch.context() as patch:
        patch.setattr("eva_ops._ops.drafts.capturing", lambda x: True)
        x.score([SMALL], function)
    with pytest.raises(ValueError, match=r"cache\.reserve\(129\) before capturing"):
        x.call(x.tokens(129), parents=[[-1] * 129])
    copy.deepcopy(x.cache).reserve(129)
    x.accept([[0, 1]])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("method", ["reset", "reorder"])
def test_a_graph_that_moves_rows_needs_the_space_first(monkeypatch, method, compiled):
    """Its replay would leave each row with the drafts of the sequence that was there before."""
    late, early = (Rows("cpu", "torch", [3, 3]) for _ in range(2))
    early.cache.reserve(6)
    for x in late, early:
        torch.compiler.reset()
        move = getattr(x.cache, method)
        move = torch.compile(move, fullgraph=True, backend="eager", disable=not compiled)
        with monkeypatch.context() as patch:
            patch.setattr("eva_ops._cache.capturing", lambda x: not compiled)
            move(torch.tensor([0, 1]))
    with pytest.raises(ValueError, match=r"cache\.reserve\(6\) before making that graph"):
        late.call(late.tokens(6), parents=[SMALL] * 2)
    early.call(early.tokens(6), parents=[SMALL] * 2)
    assert early.cache.accept([[0, 1], [0, -1]]).tolist() == [2, 1]


def test_the_first_tree_may_be_exported():
    x = Rows("cpu", "torch", [3])

    class Scoring(torch.nn.Module):
        def forward(self, q, k, v, parents):
            return eva_decode(q, k, v, *x.pooling, x.cache, parents=parents)

    graph = torch.export.export(Scoring(), (*x.tokens(6), torch.tensor([SMALL]))).module()
    x.score([SMALL], lambda q, k, v, *rest, parents, **options: graph(q, k, v, parents))
    x.accept([[0, 1]])
    with pytest.raises(ValueError, match="a graph holds"):
        x.cache.reserve(129)


def test_space_from_a_compiled_call_keeps_the_tree_and_serves_outside_inference_mode():
    torch.compiler.reset()
    x = Rows("cpu", "torch", [3, 5])
    x.score([SMALL] * 2)
    with torch.inference_mode():
        torch.compile(lambda: x.cache.reserve(129), fullgraph=True, backend="aot_eager")()
    x.cache.reorder([0, 1])
    x.accept([[0, 1], [4]])
    x.score([SMALL] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.call(x.tokens(2), parents=[[-1.0, 0]]), TypeError, "parents .*float"),
        (lambda x: x.call(x.tokens(2), parents=[-1, 0]), ValueError, r"parents .*\[1, 2\]"),
        (lambda x: eva_decode(*x.tokens(1), *x.pooling, x.cache, parents=[[-1]]), TypeError, "par"),
        (lambda x: x.cache.accept([[0]]), ValueError, "first call eva_decode with parents"),
        (lambda x: x.cache.accept([0]), ValueError, "nodes .* shape"),
        (lambda x: x.cache.accept([[0], [0, 1]]), ValueError, "nodes .* lists"),
        (lambda x: x.cache.accept(torch.zeros(1, 1)), TypeError, "nodes .*float"),
        (lambda x: x.cache.reserve(-1), ValueError, "nodes .* -1"),
    ],
)
def test_bad_arguments_allocate_nothing(call, error, message):
    x = Rows("cpu", "torch", [3])
    size = x.cache.nbytes
    with pytest.raises(error, match=message):
        call(x)
    assert x.cache.nbytes == size


@pytest.mark.gpu
@pytest.mark.parametrize("n", [6, 16, 64])
@pytest.mark.parametrize("graphs", [1, 2])
def test_cuda_graphs_replay_across_windows(rows, n, graphs):
    """Scoring and accepting are captured together or apart, on a cache that has had no tree."""
    torch.use_deterministic_algorithms(False)
    x = rows(14, 7, dtype=torch.bfloat16, key=32, value=48, window=16)
    x.drafts, spare = x.tokens(n), copy.deepcopy(x.cache)
    parents, nodes = torch.full((2, n), -1, device="cuda"), torch.full((2, n), -1, device="cuda")
    eva_decode(*x.drafts, *x.pooling, spare, parents=parents, **x.options)
    spare.accept(nodes)
    captured = [torch.cuda.CUDAGraph() for _ in range(graphs)]
    with torch.cuda.graph(captured[0]):
        room, out = x.cache.room, x.call(x.drafts, parents=parents)
        if graphs == 1:
            x.cache.accept(nodes)
    if graphs == 2:
        with torch.cuda.graph(captured[1]):
            x.cache.accept(nodes)
    for seed in range(12):
        trees = [random_tree(n, seed + b) for b in range(2)]
        paths = [path_to(trees[b], n - 1)[: x.room(b)] for b in range(2)]
        torch._foreach_copy_(x.drafts, x.tokens(n))
        parents.copy_(torch.tensor(trees))
        nodes.copy_(torch.tensor([[*path, *[-1] * n][:n] for path in paths]))
        for graph in captured:
            graph.replay()
        assert room.tolist() == [x.room(0), x.room(1)]
        x.check_tree(out, trees)
        x.took(paths)
    x.go_on(17)


@pytest.mark.gpu
def test_nothing_makes_the_host_wait(rows):
    x = rows(14, 7, dtype=torch.bfloat16, key=32, value=32)
    x.score([SMALL] * 2)
    x.accept([[0], []])
    parents = torch.tensor([SMALL] * 2, device="cuda")
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.call(x.drafts, parents=parents, attention_mask=parents < 9)
        room = x.cache.room
        x.cache.accept([[0, 1], [4, -1]])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert room.tolist() == [9, 5]
    x.took([[0, 1], [4]])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
def test_evabytes_window_on_this_gpu(dtype, width):
    sizes = {"key": width, "value": width, "window": 2048, "chunk": 16, "max_len": 9000}
    x = Rows("cuda", "triton", [6140, 2500], dtype, **sizes)
    parents = random_tree(70)
    x.score([parents] * 2)
    again = [x.call(x.drafts, parents=[parents] * 2) for _ in range(2)]
    assert torch.equal(*again)
    x.accept([path_to(parents, 69)[:4]] * 2)
    x.go_on()


@pytest.mark.gpu
def test_small_ragged_case():
    """For compute-sanitizer."""
    x = Rows("cuda", "triton", [285, 77], torch.bfloat16, key=100, window=144, max_len=333)
    parents = random_tree(37)
    x.score([parents] * 2)
    x.accept([path_to(parents, 36)[:3], []])


def compiled_for(card, x, *sizes, **options):
    with compiling_for(card) as kernels:
        for n in sizes:
            x.call(x.tokens(n), parents=[[-1] * n] * 2, **options)
            x.cache.accept([[-1] * n] * 2)
    return kernels


OFFLINE = offline_cases(STEP_TABLE, ["plain", "masked"])


@pytest.mark.offline
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    dtype = {2: torch.bfloat16, 4: torch.float32}[itemsize]
    x = Rows("cpu", "triton", [0, 0], dtype, key=width, value=width)
    options = {"attention_mask": [[1] * 6] * 2} if variant == "masked" else {}
    kernels = compiled_for(card, x, 6, **options)
    assert len({kernel.name for kernel in kernels}) == 6
    assert defects(kernels, card) == []


@pytest.mark.offline
def test_new_trees_compile_no_new_kernels():
    x = Rows("cpu", "triton", [0, 0], torch.bfloat16)
    few, many = (compiled_for(CARDS[2], x, *n) for n in ([5], [1, 2, 16, 17, 64, 96, 300]))
    assert {kernel.hash for kernel in few} == {kernel.hash for kernel in many}
