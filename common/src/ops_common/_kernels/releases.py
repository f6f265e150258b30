"""Everything that differs between Triton 3.6, 3.7, 3.8 and 3.9: Gluon's names and the C launcher.

To support another release, extend this module with its `SUPPORTED`, the bound in
`common/pyproject.toml`, and `SUPPORTED` in `noxfile.py`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.runtime import driver

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
SUPPORTED = (3, 6) <= RELEASE <= (3, 9)
"""Any other release gets the plain kernels and Triton's own launcher."""

# The old names of the copies still exist in 3.9, where they raise.
if RELEASE >= (3, 8):
    tma_load, tma_store, async_load = tma.async_load, tma.async_store, async_copy.async_load
else:
    tma_load, tma_store = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global
    async_load = async_copy.async_copy_global_to_shared

if RELEASE >= (3, 8):
    tma_add = tma.async_atomic_add
else:

    @builtin
    def tma_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
        """The compiler has this operation, but Gluon has no name for it yet."""
        indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        add = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(add, descriptor.handle, indices, tile.handle)


thread_barrier = gl.barrier if RELEASE >= (3, 7) else gl.thread_barrier

_shared = gl.shared_memory_descriptor
reinterpret = _shared.reinterpret if RELEASE >= (3, 9) else _shared._reinterpret


def tma_encoder() -> Callable[..., Any]:
    """The C function that makes a `CUtensorMap`."""
    utils = driver.active.utils
    return utils.fill_tma_descriptor_tiled if RELEASE >= (3, 7) else utils.fill_tma_descriptor


def direct_call(
    compiled: Any, grid: list[Any], stream: Any, arguments: list[Any]
) -> tuple[Callable[..., None], list[Any]]:
    """A loaded kernel's C launcher, and what to call it with.

    In `arguments`, each descriptor is its `CUtensorMap` followed by its shape and its strides.
    """
    launcher = compiled.run
    first = *grid, stream, compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, no_hooks = (None, None), (compiled.packed_metadata, None, None, None)
    if RELEASE >= (3, 7):
        # One C function serves all kernels, and is told each one's signature.
        signature = launcher.arg_annotations, launcher.kernel_signature
        last = *signature, tuple(arguments)
        return driver.active.utils.launch, [*first, *no_hooks, *no_scratch, *last]
    function = launcher.launch
    if inspect.isfunction(function):  # Triton's wrapper, which expands the descriptors
        function = inspect.getclosurevars(function).nonlocals["launcher"]
    return function, [*first, *no_scratch, *no_hooks, *arguments]
