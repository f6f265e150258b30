"""Triton's real driver and C launchers, on a stand-in for libcuda that logs what it is given."""

import ctypes
import itertools
import re
import subprocess
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from ops_common._runtime import backends
from ops_common._runtime.plans import plans
from ops_common.testing._offline import CARDS

WORD = ctypes.c_uint64
HOOK = ctypes.CFUNCTYPE(ctypes.c_int, *[WORD] * 12)
STUB = """
int (*NAME_hook)(WORDS);
int NAME(WORDS) { return NAME_hook ? NAME_hook(a, b, c, d, e, f, g, h, i, j, k, l) : 0; }
""".replace("WORDS", ", ".join(f"long {x}" for x in "abcdefghijkl"))
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)( \.ptr)?[^,\[]*(\[)?")
HOPPER, OUT_OF_MEMORY = CARDS[2], 2


def read(kind, address, count):
    return tuple((kind * count).from_address(address))


class Cuda:
    """Each method named like a function of libcuda stands in for it."""

    def __init__(self, library):
        self.launches, self.modules, self.failures = [], {}, 0
        self.compiled = weakref.WeakSet()
        self._handles, self._maps, self._hooks = itertools.count(1), [], []
        self.shared_memory, self._message = HOPPER.shared_memory, ctypes.c_char_p(b"out of memory")
        for name in (name for name in dir(self) if name.startswith("cu")):
            self._hooks.append(HOOK(lambda *args, name=name: getattr(self, name)(*args) or 0))
            hook = ctypes.cast(self._hooks[-1], ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(library, f"{name}_hook").value = hook

    def cuDeviceGetAttribute(self, out, attribute, *rest):
        values = {16: HOPPER.sm_count, 97: self.shared_memory}
        ctypes.c_int.from_address(out).value = values.get(attribute & 0xFFFF, 32)

    def cuFuncGetAttribute(self, out, attribute, *rest):
        ctypes.c_int.from_address(out).value = 0 if attribute & 0xFFFF else 1024

    def cuCtxGetCurrent(self, out, *rest):
        WORD.from_address(out).value = 1

    def cuDriverGetVersion(self, out, *rest):
        ctypes.c_int.from_address(out).value = 99_000

    def cuGetErrorString(self, code, out, *rest):
        WORD.from_address(out).value = ctypes.cast(self._message, ctypes.c_void_p).value

    def cuPointerGetAttribute(self, out, attribute, pointer, *rest):
        WORD.from_address(out).value = pointer

    def cuModuleLoadData(self, out, *rest):
        if self.failures:
            self.failures -= 1
            return OUT_OF_MEMORY
        WORD.from_address(out).value = next(self._handles)

    def cuModuleGetFunction(self, out, module, name, *rest):
        WORD.from_address(out).value = module
        self.modules[module] = ctypes.string_at(name).decode()

    def cuModuleUnload(self, module, *rest):
        self.modules.pop(module, None)

    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, shape, strides, box, *rest):
        rank &= 0xFF
        sizes = read(WORD, shape, rank), read(WORD, strides, rank - 1)
        options = [x & 0xFF for x in (dtype, *rest[1:])]
        self._maps.append((address, *sizes, read(ctypes.c_uint32, box, rank), options))
        WORD.from_address(out).value = len(self._maps) - 1

    def cuLaunchKernelEx(self, config, function, parameters, *rest):
        """Log the kernel, its grid, block and shared memory, and its parameters."""
        live = (x for x in self.compiled if x.function == function and function in self.modules)
        kernel = next(live, None)
        found = []
        if kernel is not None:
            entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.S)[1]
            declared = PARAMETER.findall(entry)
            places = read(WORD, parameters, len(declared))
            for (bits, pointer, array), place in zip(declared, places, strict=True):
                size = 8 if array else int(bits) // 8
                value = int.from_bytes(ctypes.string_at(place, size), "little")
                found.append(self._maps[value] if array else (value,) if pointer else value)
        sizes = read(ctypes.c_uint32, config, 7)
        self.launches.append((kernel and kernel.name, kernel and kernel.hash, sizes, found))


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real libcuda is loaded")
    from triton import knobs
    from triton.backends.nvidia import driver

    folder = tmp_path_factory.mktemp("libcuda")
    header = Path(driver.__file__).with_name("include") / "cuda.h"
    names = set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    source, library = "".join(STUB.replace("NAME", x) for x in names), folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    cuda = Cuda(ctypes.CDLL(library))
    with knobs.nvidia.scope():
        knobs.nvidia.libcuda_path = str(folder)
        driver.libcuda_dirs.cache_clear()
        cuda.driver = driver.CudaDriver()
    return cuda


@pytest.fixture
def cuda(libcuda, monkeypatch):
    """An H100 on which CPU tensors launch kernels, which do nothing."""
    from triton.compiler import CompiledKernel
    from triton.runtime import driver

    for name, function in {
        "get_current_device": lambda: 2000,
        "set_current_device": lambda index: None,
        "get_current_stream": lambda index: 0,
        "get_device_capability": lambda index: (9, 0),
    }.items():
        monkeypatch.setattr(libcuda.driver, name, function)
    monkeypatch.setattr(driver, "_active", libcuda.driver)
    monkeypatch.setattr(backends, "TRITON_DEVICES", ("cpu",))
    libcuda.launches.clear()
    create = CompiledKernel.__init__

    def watched(kernel, *args):
        create(kernel, *args)
        libcuda.compiled.add(kernel)

    monkeypatch.setattr(CompiledKernel, "__init__", watched)
    with mock.patch.dict(plans, clear=True):
        yield libcuda
