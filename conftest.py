"""With no GPU, the tests run the real kernels in Triton's interpreter."""

import collections
import dataclasses
import hashlib
import math
import os
import sys

import hypothesis
import pytest
import torch

GPU = torch.cuda.is_available()
INTERPRETING = os.environ.setdefault("TRITON_INTERPRET", "0" if GPU else "1") == "1"

hypothesis.settings.register_profile(
    "quick", max_examples=12, derandomize=True, database=None, deadline=None
)
hypothesis.settings.register_profile("long", max_examples=300, derandomize=False, deadline=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_addoption(parser):
    help = "of each test's cases that interpret or compile kernels, run only one in N"
    parser.addoption("--one-in", type=int, default=1, metavar="N", help=help)
    help = "the head size of the examples that name none, to reach other kernels on a GPU"
    parser.addoption("--head-size", type=int, metavar="N", help=help)


def pytest_configure(config):
    if size := config.option.head_size:
        from ops_common.testing._op import Op  # the install tests run without it

        Op.sizes = {"key": size, "value": size}


def _runs_kernels(item):
    named = any("triton" in name for name in item.fixturenames) or item.path.stem.endswith(
        "_tables"
    )
    return named or item.callspec.params.get("backend") == "triton" or "offline" in item.keywords


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each test keeps the cases whose ids hash lowest, so no other test changes its sample."""
    tests, dropped = collections.defaultdict(list), set()
    for item in items:
        if hasattr(item, "callspec") and _runs_kernels(item) and "releases" not in item.keywords:
            tests[item.function].append(item)
    for cases in tests.values():
        cases.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        dropped.update(cases[math.ceil(len(cases) / config.option.one_in) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETING or not GPU):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("offline") and INTERPRETING:
        pytest.skip("needs TRITON_INTERPRET=0")


@pytest.fixture(scope="session")
def device():
    return "cuda" if GPU and not INTERPRETING else "cpu"


@pytest.fixture(scope="session", params=["triton", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=["bfloat16", "float16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def short_segments(monkeypatch):
    """Split sequences from 129 tokens, so that short tests reach the code for long ones."""
    from ops_common._linear import split  # the install tests run without it

    monkeypatch.setattr(split, "SHORTEST_SPAN", 64)
    monkeypatch.setattr(split, "LONGEST_UNSPLIT", 64)
    monkeypatch.setattr(split, "_sm_count", lambda device: 132)


@pytest.fixture(scope="session")
def correlated():
    def keys(like, cosine):
        """Unit vectors, any two of which have about this cosine."""
        generator = torch.Generator().manual_seed(1)
        noise = torch.randn(like.shape, generator=generator) * like.shape[-1] ** -0.5
        shared = torch.nn.functional.normalize(noise[:, :1], dim=-1)
        mixed = cosine**0.5 * shared + (1 - cosine) ** 0.5 * noise
        return torch.nn.functional.normalize(mixed, dim=-1).to(like)

    return keys


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In this mode PyTorch fills new tensors with NaN, so an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A plan would outlive the constants that a test has patched."""
    if module := sys.modules.get("ops_common._runtime.plans"):
        module.plans.clear()


def hasten_interpreter(assign):
    """Skip the interpreter's work that changes no result, which is half of its time."""
    if not INTERPRETING:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    patching_call = InterpretedFunction.__call__
    patched = set()

    def call(self, *args, **kwargs):
        # Every call would patch the language anew. The launch has patched `tl`, and the other
        # modules that Triton's own helpers use stay patched.
        module = self.fn.__module__
        if module.startswith("triton.") and module not in patched:
            patched.add(module)
            return patching_call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    # It computes a check for every integer operation, and outside debug mode never reads it.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    assign(InterpretedFunction, "__call__", call)
    assign(interpreter_builder, "options", options)


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        hasten_interpreter(patch.setattr)
        yield
