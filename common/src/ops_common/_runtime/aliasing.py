"""Tensors that are updated in place, and share memory with other inputs or with themselves.

`torch.compile` passes inputs that share memory to its graph as one base, and rebuilds each from it
at the offset that it had when it was traced. Nothing checks that offset, so without our guards a
function compiled for `pool[:, 0]` and `pool[:, 1]` would update those when given two other slices.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.plans import opaque

mark_updated = opaque(torch.autograd.graph.increment_version)
"""A kernel's writes don't count in a tensor's version, which autograd and `EvaCache` read."""


def is_expanded(x: Tensor) -> bool:
    """Whether several of its elements are one in memory, so that it cannot be updated in place."""
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def _at_compile_time(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard, make_dupe_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    storage = context.get_local("updated").as_fake().untyped_storage()
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output

    def calling(source: Any, method: str) -> Any:
        return CallFunctionNoArgsSource(AttrSource(source, method))

    def add_guards(module: Any) -> None:
        inputs = [x for x in graph.graphargs if isinstance(x.fake_tensor, Tensor)]
        sources = [x.source for x in inputs if x.fake_tensor.untyped_storage() is storage]
        for source in sources if len(sources) > 1 else ():
            install_guard(calling(source, "storage_offset").make_guard(GuardBuilder.EQUALS_MATCH))
            first, own = (calling(x, "untyped_storage") for x in (sources[0], source))
            if (same_storage := make_dupe_guard(own, first)) is not None:
                install_guard(own.make_guard(same_storage))

    graph.add_graph_finalizer(add_guards)


def guard_aliases(updated: Tensor) -> None:
    """Make a compiled function compile again when its views of this tensor's memory move."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_at_compile_time)
