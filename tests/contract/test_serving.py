"""What servers ask of a pool: new requests, their own padding slot, and trees of drafts."""

import functools
import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opregistry
from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op

NAMES = [
    name
    for name in opregistry.names()
    if {"parents", "state_indices"} <= inspect.signature(opregistry.get(name)).parameters.keys()
]
TREE = [-1, 0, 0, 2, -1, 3, 1]


@pytest.fixture(scope="session", params=NAMES)
def step(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


class Server:
    """One call's tokens, packed or as a batch, and a pool of 24 random states."""

    def __init__(self, op, lengths, packed=True):
        sizes = (
            {"length": sum(lengths) + 1}
            if packed
            else {"batch": len(lengths), "length": lengths[0]}
        )
        self.op, self.packed, self.lengths = op, packed, lengths
        self.example = op.example(key=16, value=16, **sizes)
        self.offsets = [0, *itertools.accumulate(lengths)]
        shape = self.example.arguments["initial_state"].shape[1:]
        self.pool = torch.randn(24, *shape, generator=torch.Generator().manual_seed(2)).to(
            op.device
        )

    def arguments(self, **indices):
        indices |= {"cu_seqlens": self.offsets} if self.packed else {}
        tensor = functools.partial(torch.tensor, device=self.op.device)
        indices = {name: tensor(x) if isinstance(x, list) else x for name, x in indices.items()}
        return self.example.replace(initial_state=self.pool, **indices).arguments

    def call(self, **indices):
        self.before = self.pool.clone()
        return self.op.call(**self.arguments(**indices))[0]

    def own(self, x, sequence):
        return (
            x[:1, self.offsets[sequence] : self.offsets[sequence + 1]]
            if self.packed
            else x[sequence : sequence + 1]
        )

    def alone(self, sequence, path, state):
        """The reference's last output and state, for these of a sequence's tokens."""
        arguments = self.example.replace(initial_state=state[None]).arguments
        cut = [name for name, axes in self.example.axes.items() if "t" in axes]
        arguments |= {name: self.own(arguments[name], sequence)[:, path] for name in cut}
        wide = {n: x.cpu().double() if torch.is_tensor(x) else x for n, x in arguments.items()}
        out, state = self.op.reference(**wide)
        return out[0, -1], state[0]

    def check_tree(self, out, sequence, parents, slots, start):
        for node in range(self.lengths[sequence]):
            path = [node]
            while parents[path[0]] >= 0:
                path.insert(0, parents[path[0]])
            expected, state = self.alone(sequence, path, start)
            assert_close(self.own(out, sequence)[0, node], expected)
            if slots[node] >= 0:
                assert_close(self.pool[slots[node]], state)

    def changed(self):
        same = (self.pool == self.before) | (self.pool.isnan() & self.before.isnan())
        return (~same).flatten(1).any(1).nonzero()[:, 0].tolist()


def assert_close(x, expected):
    assert relative_error(x, expected) < TOLERANCES[torch.float32][0]


@pytest.mark.parametrize("kind", [torch.bool, torch.int32], ids=str)
@pytest.mark.parametrize("lengths", [(1, 2, 1), (70, 2, 0)], ids=str)
def test_a_new_request_ignores_its_slot(step, lengths, kind):
    server = Server(step, lengths)
    server.pool[3] = torch.nan
    flags = torch.tensor([0, 9, 1, 9, 1, 9], device=step.device).to(kind)[::2]
    out = server.call(state_indices=[3, 5, 7], has_initial_state=flags)
    for n, (slot, start) in enumerate([(3, 0 * server.before[0]), (5, server.before[5])]):
        expected, state = server.alone(n, list(range(lengths[n])), start)
        assert_close(server.own(out, n)[0, -1], expected)
        assert_close(server.pool[slot], state)
    assert out.isfinite().all()


@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize("pad", [0, 1])
def test_the_padding_slot_is_neither_shared_nor_written(step, count, pad):
    slots = [n + 2 if n % 2 else pad for n in range(count)]
    server, plain = (Server(step, [1] * count, packed=False) for _ in range(2))
    out = server.call(state_indices=slots, pad_slot_id=pad)
    assert torch.equal(out, plain.call(state_indices=[-1 if x == pad else x for x in slots]))
    assert torch.equal(server.pool, plain.pool)
    assert server.changed() == slots[1::2]


@pytest.mark.parametrize("packed", [False, True])
def test_each_node_of_a_tree_equals_its_path_alone(step, packed):
    """The first row overwrites the slot that it starts from, and the second skips a parent's."""
    slots = [[*range(1, 8)], [8, 9, 0, 10, 11, 12, 13], [0] * 7]
    parents = [TREE, [-1, -1, 1, 1, 2, 99 if packed else 4, 0], [50] * 7]
    server = Server(step, (7, 5, 2) if packed else (7, 7, 7), packed)
    options = {"num_accepted_tokens": [2, 1, 1], "has_initial_state": [True, False, True]}
    out = server.call(state_indices=slots, parents=parents, pad_slot_id=0, **options)
    server.check_tree(out, 0, parents[0], slots[0], server.before[2])
    server.check_tree(out, 1, parents[1], [x or -1 for x in slots[1]], 0 * server.before[8])
    assert not server.own(out, 2).any()
    assert server.changed() == [*range(1, 12 if packed else 14)]


@given(st.lists(st.integers(0, 99), min_size=1, max_size=6))
def test_any_tree(step, draws):
    parents, slots = [x % (t + 1) - 1 for t, x in enumerate(draws)], [*range(len(draws))]
    server = Server(step, [len(draws)], packed=False)
    out = server.call(state_indices=[slots], parents=[parents])
    server.check_tree(out, 0, parents, slots, server.before[0])


@pytest.mark.parametrize("parent", [-2, 2, 2**32])
def test_a_bad_parent_costs_only_its_request(step, monkeypatch, parent):
    server = Server(step, (3, 3))
    indices = {"state_indices": [[0, 1, 2], [3, 4, 5]], "parents": [[-1, 0, parent], [-1, 0, 0]]}
    if step.device == "cpu":
        with pytest.raises(ValueError, match=r"parents must .* sequence 0"):
            server.call(**indices)
        assert server.changed() == []
        monkeypatch.setattr("ops_common._linear.pools.Requests.check", lambda self: None)
    out = server.call(**indices)
    assert server.own(out, 0).isnan().all()
    server.check_tree(out, 1, [-1, 0, 0], [3, 4, 5], server.before[3])
    assert server.changed() == [3, 4, 5]


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ({"has_initial_state": [True]}, ValueError, "has_initial_state needs state_indices"),
        ({"state_indices": [0], "has_initial_state": [1.0]}, TypeError, "has_initial_state must"),
        (
            {"state_indices": [0], "has_initial_state": [True] * 2},
            ValueError,
            "has_initial_state must",
        ),
        (
            {"state_indices": [0], "parents": [[-1]]},
            ValueError,
            r"parents needs state_indices \[N, n\]",
        ),
        ({"state_indices": [[0, 1]], "parents": [[-1]]}, ValueError, "parents must"),
        ({"state_indices": [0], "pad_slot_id": 0.0}, TypeError, "pad_slot_id must"),
    ],
)
def test_bad_arguments(step, indices, error, message):
    server = Server(step, [1])
    if "state_indices" not in indices:
        server.pool = server.pool[:1]
    with pytest.raises(error, match=message):
        server.call(**indices)
    assert server.changed() == []


def tree_arguments(server, parents=TREE, first=1):
    slots = [[*range(first, first + 7)]]
    return server.arguments(
        state_indices=slots, parents=[parents], has_initial_state=[True], pad_slot_id=0
    )


def test_a_tree_compiles_whole(step):
    server, eager = (Server(step, [7]) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(step.function, fullgraph=True, backend="aot_eager")
    out, _ = compiled(**tree_arguments(server), backend=step.backend)
    assert torch.equal(out, step.call(**tree_arguments(eager))[0])
    assert torch.equal(server.pool, eager.pool)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_another_tree(step):
    server, eager = (Server(step, [7]) for _ in range(2))
    captured, other = tree_arguments(server), tree_arguments(eager, [-1, -1, 1, 0, 3, 3, 2], 10)
    step.call(**captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = step.call(**captured)
    for name in ("state_indices", "parents", "initial_state"):
        captured[name].copy_(other[name])
    graph.replay()
    assert torch.equal(out, step.call(**other)[0])
    assert torch.equal(server.pool, eager.pool)


@pytest.mark.offline
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_a_tree_compiles_for_every_card(card):
    op = Op(NAMES[CARDS.index(card) % len(NAMES)], "triton", "cpu", torch.bfloat16)
    with compiling_for(card) as kernels:
        op.call(**tree_arguments(Server(op, [7])))
    assert kernels
    assert defects(kernels, card) == []
