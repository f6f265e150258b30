"""Launching kernels: from a plan through Triton's C launcher, or else in Triton's ordinary way.

A plan's kernels are compiled side by side. The direct call skips Triton's dispatch and its launch
hooks. The interpreter, AMD cards and kernels that need scratch memory take the ordinary way.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime import driver
from triton.runtime.cache import triton_key

from ops_common._kernels import releases
from ops_common._runtime import gpu
from ops_common._runtime.plans.symbols import Symbol, value_of
from ops_common._runtime.plans.tensors import SymbolicTensor
from ops_common._runtime.plans.trace import Spelled, Trace, current


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    """In the order of the kernel's parameters."""
    options: dict[str, Any]


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    """`kernel[grid](*args, **named)`. In a plan, an empty grid only compiles the kernel."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | named
    arguments = {name: given.pop(name) for name in kernel.arg_names}
    # Fusion is the default, but Triton 3.9 warns unless it is asked for.
    options = {"enable_fp_fusion": True} | given
    if (trace := current.get()) is not None:
        trace.effects.append(Launch(kernel, grid, arguments, options))
    elif all(grid):
        kernel[grid](**arguments, **options)


def _is_descriptor(x: Any) -> bool:
    """Triton and Gluon each have a class for them."""
    return hasattr(x, "block_shape")


def _moved(descriptor: Any, base: Any, shape: Any, strides: Any) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base, descriptor.shape, descriptor.strides = base, shape, strides
    return descriptor


def _sample(x: Any, specialised: bool = True) -> Any:
    """A stand-in for which Triton compiles the same kernel as for `x`, in every call of the trace.

    Triton tells apart integers that are 1, multiples of 16 or wider than 32 bits, and addresses
    that are multiples of 16. Asking those questions of a symbol adds the guards.
    """
    if isinstance(x, tuple):
        items = [_sample(item) for item in x]  # `do_not_specialize` does not reach into tuples
        return type(x)(*items) if hasattr(x, "_fields") else tuple(items)
    if _is_descriptor(x):
        sizes = ([*map(value_of, part)] for part in (x.shape, x.strides))
        return _moved(x, _sample(x.base), *sizes)
    if isinstance(x, SymbolicTensor):
        address = int(specialised and x.data_ptr() % 16 != 0)
        return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: address, ptr_range=lambda: 0)
    if isinstance(x, Symbol) and isinstance(x.value, int):
        _ = x < -(2**31), x < 2**31, specialised and x % 16 != 0 and x == 1
    return value_of(x)


def _samples(call: Launch) -> dict[str, Any]:
    samples = {}
    for parameter in call.kernel.params:
        x = call.arguments[parameter.name]
        if parameter.is_constexpr:
            samples[parameter.name] = int(x) if isinstance(x, Symbol) else x
        else:
            samples[parameter.name] = _sample(x, not parameter.do_not_specialize)
    return samples | call.options


# From Triton 3.8 a kernel is unloaded when it is collected, and Triton's cache may drop one that
# two threads compiled at once. A CUDA graph can outlive any plan, so kernels stay here for good.
_loaded: dict[Hashable, Any] = {}


def load(compiled: Any) -> Any:
    """The kernel, loaded on the current device. After a failure, the next call tries again."""
    compiled = _loaded.setdefault((driver.active.get_current_device(), compiled.hash), compiled)
    # Triton's `run` loads only at its first use, and may replace itself with an `OutOfResources`.
    compiled._init_handles()
    if isinstance(compiled.run, functools.partial):
        compiled.run()
    return compiled


def build_launcher(compiled: Any) -> None:
    """Put the kernel's C launcher in Triton's cache, so that `load` only has to import it.

    The launcher made here may be another kernel's. Triton 3.6 gives all their modules one name, so
    threads that import them at the same time overwrite each other's.
    """
    driver.active.launcher_cls(compiled.src, compiled.metadata)


def _build(calls: list[Launch]) -> list[Any]:
    samples = [_samples(call) for call in calls]

    def compile_one(index: int) -> Any:
        return calls[index].kernel.run(**samples[index], grid=(1,), warmup=True)

    def in_thread(index: int) -> None:
        try:
            compiled = compile_one(index)
        except Exception:
            return  # some Pythons cannot parse source in two threads at once: it is retried below
        build_launcher(compiled)

    # One of each variant, as far as its constants and absent operands tell.
    variants = {
        (call.kernel, *(x if name.isupper() else x is None for name, x in sample.items())): i
        for i, (call, sample) in enumerate(zip(calls, samples, strict=True))
    }
    triton_key()  # or every thread would hash Triton's library for itself
    device, jobs = (driver.active.get_current_device(),), []
    threads = ThreadPoolExecutor(initializer=driver.active.set_current_device, initargs=device)
    # In threads, Triton's changes to the warning filters would outlive it. A Python that is
    # shutting down starts no threads.
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(), threads:
        jobs = [threads.submit(in_thread, i) for i in variants.values()]
    for job in jobs:
        job.result()
    return [load(compile_one(i)) for i in range(len(calls))]


def _ordinary(trace: Trace, call: Launch) -> str:
    def real(x: Any) -> Any:
        if not _is_descriptor(x):
            return x
        return Spelled(trace.call(_moved, _moved(x, None, (), ()), x.base, x.shape, x.strides))

    arguments = map(real, call.arguments.values())
    return trace.call(launch, call.kernel, call.grid, *arguments, **call.options)


def _addresses(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_addresses, x))
    return x.address if isinstance(x, SymbolicTensor) else x


def _encoded(trace: Trace, x: Any, layout: dict[str, Any]) -> list[Any]:
    """A descriptor as the C launcher takes it. Launches with the same one encode it once."""
    # A new thread has no CUDA context until it sets a device, and encoding needs one.
    device = driver.active.get_current_device()
    trace.variable(trace.call(driver.active.set_current_device, device))
    encoding = trace.call(
        releases.tma_encoder(),
        x.base.address,
        layout["swizzle"],
        layout["elem_size"],
        TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        *map(tuple, (layout["block_size"], x.shape, x.strides)),
        x.padding == "nan",
    )
    return [Spelled(trace.variable(encoding)), *x.shape, *x.strides]


def bind(trace: Trace, call: Launch, compiled: Any) -> str:
    """The line that launches a loaded kernel."""
    metadata = compiled.metadata
    if not (releases.SUPPORTED and metadata.target.backend == "cuda"):
        return _ordinary(trace, call)
    layouts = metadata.tensordesc_meta or []  # there are none for a card without TMA
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    descriptors = sum(map(_is_descriptor, call.arguments.values()))
    if scratch or metadata.instrumentation_mode or len(layouts) < descriptors:
        return _ordinary(trace, call)

    arguments: list[Any] = []
    remaining: Iterator[dict[str, Any]] = iter(layouts)
    for x in call.arguments.values():
        arguments += _encoded(trace, x, next(remaining)) if _is_descriptor(x) else [_addresses(x)]
    device = driver.active.get_current_device()
    stream = Spelled(trace.variable(trace.call(driver.active.get_current_stream, device)))
    grid = [*call.grid, 1, 1][:3]
    function, arguments = releases.direct_call(compiled, grid, stream, arguments)
    return trace.call(function, *arguments)


def bind_launches(trace: Trace) -> None:
    """Compile the trace's kernels, and replace each `Launch` among its effects with a line."""
    effects, trace.effects = trace.effects, []
    calls = [x for x in effects if isinstance(x, Launch)]
    kernels = iter([None] * len(calls) if gpu.interpreting() else _build(calls))
    for effect in effects:
        if not isinstance(effect, Launch):
            trace.effects.append(effect)
        elif (compiled := next(kernels)) is None:
            trace.effects.append(_ordinary(trace, effect))
        elif all(effect.grid):
            trace.effects.append(bind(trace, effect, compiled))
