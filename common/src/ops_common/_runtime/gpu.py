"""What Triton is about to compile for, detected at the first launch and never at import."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    arch: str
    """`sm_90`, `gfx942` and so on, or `interpreter`."""
    shared_memory: int
    """The bytes that one program may use."""
    sm_count: int


INTERPRETER = Device("interpreter", shared_memory=0, sm_count=4)


@functools.cache
def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter, which is settled when they are imported."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def current_device() -> Device:
    if interpreting():
        return INTERPRETER
    from triton.runtime import driver

    return _describe(driver.active.get_current_device())


@functools.cache
def _describe(index: int) -> Device:
    from triton.runtime import driver

    target = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(index)
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Device(arch, properties["max_shared_mem"], properties["multiprocessor_count"])
