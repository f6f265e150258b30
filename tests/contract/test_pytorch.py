"""Living inside PyTorch: determinism, compilation, checkpointing and CUDA graphs."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from ops_common.testing._accuracy import differentiate, tensors
from ops_common.testing._offline import CARDS, compiling_for


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(op, **options):
    return torch.compile(lambda **arguments: op.call(**arguments), fullgraph=True, **options)


def offsets(op, *values):
    return torch.tensor(values, dtype=torch.int32, device=op.device)


def test_auto_is_triton_on_a_gpu_and_torch_elsewhere(torch_op, same_bits):
    arguments = torch_op.example(torch.bfloat16).arguments
    backend = "triton" if torch_op.device == "cuda" else "torch"
    expected = differentiate(torch_op.function, {**arguments, "backend": backend})
    same_bits(differentiate(torch_op.function, arguments), expected)


def test_the_same_call_gives_the_same_bits(any_op, same_bits):
    torch.use_deterministic_algorithms(False)
    sizes = {"batch": 2, "length": 5000, "heads": 4} if any_op.device == "cuda" else {"length": 60}
    example = any_op.example(torch.bfloat16, group=2, **sizes)
    same_bits(any_op.run(example), any_op.run(example))


def test_a_second_derivative_is_refused(op):
    example = op.example(length=8)
    v = example.arguments[example.value].requires_grad_()
    loss = sum(x.sum() for x in tensors(op.call(**example.arguments)))
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(loss, v, create_graph=True)


class Calling(torch.nn.Module):
    """The op as a function of its example's float tensors."""

    def __init__(self, op, example):
        super().__init__()
        self.op, self.example = op, example

    def forward(self, *floats):
        given = dict(zip(self.example.floats, floats, strict=True))
        return tensors(self.op.call(**self.example.replace(**given).arguments))


def exported(module, inputs):
    return torch.export.export(module, inputs).module()


TRACERS = {
    "export": exported,
    "decomposed": lambda f, inputs: torch.export.export(f, inputs).run_decompositions({}).module(),
    "make_fx": lambda f, inputs: make_fx(lambda *args: f(*args))(*inputs),
}


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_has_eagers_gradients(op, tracer, trained):
    example = op.example(length=20)
    inputs = tuple((x / 2).requires_grad_(trained) for x in example.floats.values())
    graph, expected = TRACERS[tracer](Calling(op, example), inputs), op.run(example)
    for _ in range(2):
        results = differentiate(lambda **floats: graph(*floats.values()), example.floats)
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("route", ["forward_ad", "jvp", "exported"])
def test_a_forward_mode_derivative_is_refused(any_op, route):
    example = any_op.example(length=1)
    function, inputs = Calling(any_op, example), tuple(example.floats.values())
    if route == "exported" and not example.updated:
        function = exported(function, inputs)

    def with_dual_tensor():
        with forward_ad.dual_level():
            function(forward_ad.make_dual(inputs[0], inputs[0].cos()), *inputs[1:])

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, inputs, inputs) if route == "jvp" else with_dual_tensor()


@pytest.mark.parametrize(
    "wrap",
    [AsyncCollectiveTensor, lambda x: (-x)._neg_view()],
    ids=["subclass", "negative_view"],
)
def test_any_tensor_may_need_the_dispatcher(any_op, wrap, same_bits):
    example = any_op.example(length=1)

    def outputs(**changes):
        copies = {name: copy.deepcopy(example.arguments[name]) for name in example.updated}
        return tensors(any_op.call(**example.replace(**copies, **changes).arguments))

    expected = outputs()
    for name, x in example.floats.items():
        same_bits(outputs(**{name: wrap(x)}), expected)


def test_a_call_from_a_new_thread(op, same_bits):
    example = op.example(torch.bfloat16, length=32)
    expected = op.call(**example.arguments)
    with ThreadPoolExecutor(1) as thread:
        same_bits(thread.submit(op.call, **example.arguments).result(), expected)


def test_inference_mode(op, same_bits):
    example = op.example(torch.bfloat16, length=60)
    with torch.inference_mode():
        output = tensors(op.call(**example.arguments))[0]
    same_bits(output, op.run(example)["output0"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, reentrant, same_bits):
    example = op.example(length=60)

    def gradients(wrap):
        leaves = {name: x.clone().requires_grad_() for name, x in example.floats.items()}

        def loss(*values):
            arguments = example.replace(**dict(zip(leaves, values, strict=True))).arguments
            return sum(x.square().sum() for x in tensors(op.call(**arguments)))

        wrap(loss, *leaves.values()).backward()
        return [x.grad for x in leaves.values()]

    recomputed = gradients(functools.partial(checkpoint, use_reentrant=reentrant))
    same_bits(recomputed, gradients(lambda f, *values: f(*values)))


def test_compiles_once_for_all_lengths(op, same_bits):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(op, backend=counter, dynamic=True)
    for length in (101, 70, 155):
        example = op.example(length=length)
        # The first call may start over once, to make a constant of a float argument.
        with torch.compiler.set_stance("fail_on_recompile" if counter.frame_count else "default"):
            same_bits(differentiate(function, example.arguments), op.run(example))
    assert counter.frame_count


def test_compiles_with_one_tensor_given_twice(torch_op, same_bits):
    example = torch_op.example(length=60)
    v = example.arguments[example.value] / 10  # a recurrence would overflow on longer keys
    twins = [name for name, x in example.operands.items() if x.shape == v.shape]

    def call(v):
        return torch_op.call(**{**example.arguments, **dict.fromkeys(twins, v)})

    function = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(differentiate(function, {"v": v}), differentiate(call, {"v": v}))


def test_compiles_with_offsets(packed_op, pack, same_bits):
    function = compiled(packed_op, backend="aot_eager")
    for middle in (10, 55):
        example = pack(packed_op.example(length=70), [0, middle, 70])
        same_bits(differentiate(function, example.arguments), packed_op.run(example))


@pytest.mark.gpu
def test_compiles_with_inductor(triton_op, same_bits):
    function = compiled(triton_op, dynamic=True)
    for length in (101, 155):
        example = triton_op.example(torch.bfloat16, length=length, heads=2)
        same_bits(differentiate(function, example.arguments), triton_op.run(example))


def capture(op, example):
    """A CUDA graph of the forward and backward, which fails if either waits for the GPU."""
    torch.use_deterministic_algorithms(False)
    run = functools.partial(op.run, example, incoming=lambda i, x: x.detach().cos())
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    return graph, results, run


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_values(op, same_bits):
    example = op.example(torch.bfloat16, length=200)
    graph, results, run = capture(op, example)
    for name, x in op.example(torch.bfloat16, length=200, seed=1).floats.items():
        example.arguments[name].copy_(x)
    graph.replay()
    same_bits(results, run())


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_offsets(packed_op, pack, same_bits):
    example = packed_op.example(torch.bfloat16, length=300)
    example = pack(example, [0, 100, 200, 300])
    graph, results, run = capture(packed_op, example)
    example.arguments["cu_seqlens"].copy_(offsets(packed_op, 0, 3, 3, 277))
    graph.replay()
    same_bits(results, run())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_refuses_offsets_on_the_cpu(packed_op):
    example = packed_op.example().replace(cu_seqlens=torch.tensor([0, 100]))
    with pytest.raises(ValueError, match=r"cu_seqlens.*CUDA graph"):
        capture(packed_op, example)


@pytest.mark.offline
def test_new_lengths_compile_no_new_kernels(triton_op):
    triton_op.device = "cpu"

    def kernels_for(lengths):
        with compiling_for(CARDS[2]) as kernels:
            for length in lengths:
                triton_op.run(triton_op.example(torch.bfloat16, length=length, heads=2, key=24))
        return {kernel.hash for kernel in kernels}

    first = kernels_for([100])
    assert first
    assert kernels_for([1, 2, 15, 16, 17, 48, 64, 128, *range(131, 4000, 333)]) == first
