"""Finding a call's plan, and extending the plan when the call takes a new branch.

The key has the function, each tensor's type, device and rank, the settings, PyTorch's matmul
precision and deterministic mode, and the overrides of launch settings. Sizes, strides, addresses
and the other numbers are not in it.

The traces of one key agree up to the guard where they part, so they merge into one function of
nested `if`s, and a call evaluates each condition on its path once.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ops_common._runtime import configs
from ops_common._runtime.plans.symbols import Step, Symbol
from ops_common._runtime.plans.tensors import SymbolicTensor
from ops_common._runtime.plans.trace import Trace, current

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These bound the memory of a program whose settings or head sizes never stop changing.
_MOST_PLANS, _MOST_TRACES = 256, 128
_TENSORS = Tensor, torch.nn.Parameter
_MISS = object()


def _source(traces: list[list[Step]], start: int, indent: str) -> Iterator[str]:
    """The lines for these traces, which agree before step `start`."""
    for position in range(start, max(map(len, traces))):
        branches: dict[Step, list[list[Step]]] = {}
        for steps in traces:
            if position < len(steps):
                branches.setdefault(steps[position], []).append(steps)
        if not branches:
            return
        (step, traces), *others = branches.items()
        for condition, branch in others:
            yield f"{indent}if {condition.code}:"
            yield from _source(branch, position + 1, indent + " ")
        if step.is_guard:
            yield f"{indent}if not ({step.code}): return MISS".replace("not (not ", "(")
        else:
            yield indent + step.code


def _symbolic(trace: Trace, name: str, x: Any) -> Any:
    if type(x) in _TENSORS:
        return SymbolicTensor.argument(trace, name, x)
    if type(x) is list:
        return [_symbolic(trace, f"{name}[{i}]", item) for i, item in enumerate(x)]
    return Symbol(trace.arithmetic, name, x) if type(x) in (int, float) else x


class Plan:
    """It holds compiled kernels and generated code, and no tensor."""

    def __init__(self, args: Sequence[Any]) -> None:
        device = next((x.device for x in args if type(x) in _TENSORS), torch.device("cpu"))
        self.gpu = device.index if device.type == "cuda" else -1
        self.traces: list[list[Step]] = []
        self.source = ""
        self.run: Callable[..., Any] = lambda *args: _MISS
        self._namespace: dict[str, Any] = {"MISS": _MISS}

    def extend(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        """Add the branch that these arguments take. If that raises, the plan runs as before."""
        trace, names = Trace(self._namespace), [f"a{i}" for i in range(len(args))]
        token = current.set(trace)
        try:
            result = function(*(_symbolic(trace, *x) for x in zip(names, args, strict=True)))
        finally:
            current.reset(token)
        if not all(isinstance(x, str) for x in trace.effects):
            from ops_common._kernels.launcher import bind_launches  # it imports Triton

            bind_launches(trace)
        steps = trace.arithmetic.steps
        # Another thread may have added this branch while we waited for the lock.
        if not any(known[:-1] == steps for known in self.traces):
            effects = "; ".join([*trace.effects, f"return {trace.code(result)}"])
            self.traces.append([*steps, Step(effects, False)])
            self.source = "\n".join(
                [f"def run({', '.join(names)}):", *_source(self.traces, 0, " ")]
            )
            exec(compile(self.source, f"<plan of {function.__name__}>", "exec"), self._namespace)
            self.run = self._namespace["run"]


plans: dict[Hashable, Plan] = {}
_tracing = threading.RLock()


def _describe(args: Sequence[Any], key: list[Any]) -> list[Any]:
    for x in args:
        kind = type(x)
        if x is None:
            key.append(None)
        elif kind in _TENSORS:
            key += x.dtype, x.get_device(), x.ndim
        elif kind is int or kind is float:
            key.append(kind)
        elif kind is list:
            key.append(tuple(_describe(x, [])))
        elif isinstance(x, tuple):
            key += x, tuple(map(type, x))  # True equals 1.0, but is no scale
        else:
            key.append(x)
    return key


def _extend_and_run(function: Callable[..., Any], key: Hashable, args: Sequence[Any]) -> Any:
    with _tracing:
        plan = plans.get(key)
        if plan is None or len(plan.traces) >= _MOST_TRACES:
            plan = Plan(args)
        with torch.cuda.device(plan.gpu):
            plan.extend(function, args)
        plans[key] = plan
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]
    with torch.cuda.device(plan.gpu):
        return plan.run(*args)


def planned(function: _Function) -> _Function:
    """`function`, run from a plan and on its first tensor's device.

    Its arguments are positional. Plain tensors, ints and floats are symbolic, alone or in a list.
    All the others, tuples of numbers too, are settings, and must be hashable.
    """

    def call(*args: Any) -> Any:
        precision = torch._C._get_fp32_precision_getter("cuda", "matmul")
        modes = precision, torch._C._get_deterministic_algorithms(), configs.overrides_key
        key = tuple(_describe(args, [function, modes]))
        if (plan := plans.get(key)) is not None:
            if plan.gpu < 0 or plan.gpu == torch._C._cuda_getDevice():
                result = plan.run(*args)
            else:
                with torch.cuda.device(plan.gpu):
                    result = plan.run(*args)
            if result is not _MISS:
                return result
        return _extend_and_run(function, key, args)

    return cast(_Function, call)
