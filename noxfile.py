"""Development tasks. `nox --list` shows them; arguments after `--` go to the task's command."""

import os
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "releases", "install"]
nox.options.default_venv_backend = "venv"

PACKAGES = ["common", *sorted(map(str, Path("packages").iterdir()))]
TEST_TOOLS = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]["test"]
PARALLEL = ["pytest", "-n", "auto", "--dist", "worksteal"]
TORCH = "torch==2.13.0"
SUPPORTED = ["3.6", "3.7", "3.8", "3.9"]
# The oldest releases supported go together, and so do the newest.
RELEASES = {
    # Its interpreter cannot take a run-time loop bound under a newer numpy.
    "3.6": ["triton==3.6.*", "numpy<2.4", "transformers==5.17.*"],
    "3.9": ["triton==3.9.*", "numpy", "transformers==5.27.*"],
}
EACH_TRITON = nox.parametrize("triton", list(RELEASES), ids=[f"triton{x}" for x in RELEASES])
# Enough to run every kernel again.
AGAIN = (
    "common or transformers or triton and (test_accurate and types and bfloat16 or then_decode"
    " or cross_shards or test_packed and edge)"
)
QUICK = "test_accurate and types and bfloat16 or then_decode"


def _develop(session: nox.Session, *extras: str) -> None:
    session.install(TORCH)
    session.install("pluggy", *TEST_TOOLS, *extras)
    session.install("--no-deps", *(f"--editable={package}" for package in PACKAGES))


def _test(session: nox.Session, triton: str, running: list[str], compiling: list[str]) -> None:
    _develop(session, *RELEASES[triton])
    if session.posargs:
        session.run("pytest", *session.posargs)
        return
    session.run(*PARALLEL, "-m", "not (install or offline or large or vllm)", *running)
    session.run(
        *PARALLEL, "-m", "offline and not releases", *compiling, env={"TRITON_INTERPRET": "0"}
    )


@nox.session
@EACH_TRITON
def tests(session: nox.Session, triton: str) -> None:
    """Run every test, with a sample of the cases that interpret or compile kernels."""
    if triton == "3.6":
        _test(session, triton, ["--one-in=6"], ["--one-in=6"])
    else:
        _test(session, triton, ["-k", AGAIN], ["--one-in=20", "-k", "not new_lengths"])


@nox.session(reuse_venv=True)
def quick(session: nox.Session) -> None:
    """Run ruff, and check every op's accuracy on both backends, in under two minutes."""
    _develop(session, "ruff", *RELEASES["3.9"])
    session.run("ruff", "check")
    session.run(*PARALLEL, "tests/contract", "-k", QUICK, *session.posargs)


@nox.session
@EACH_TRITON
def exhaustive(session: nox.Session, triton: str) -> None:
    """Run every case of every test, on the GPU or else in Triton's interpreter."""
    _test(session, triton, [], [])
    session.run("pytest", "-m", "large")


@nox.session
def releases(session: nox.Session) -> None:
    """Under every supported Triton, compile the Gluon twins and check the direct launches."""
    session.install(TORCH)
    session.install("hypothesis", "numpy", "pluggy", "pytest", "pytest-xdist")
    session.install("--no-deps", *(f"--editable={package}" for package in PACKAGES))
    for release in session.posargs or SUPPORTED:
        session.install(f"triton=={release}.*")
        session.run(*PARALLEL, "-m", "releases", "tests/launcher", env={"TRITON_INTERPRET": "0"})


@nox.session(reuse_venv=True)
def vllm(session: nox.Session) -> None:
    """Run the plugin in vLLM's engine beside the stock layer. The first argument is a release."""
    release, *options = session.posargs or ["0.36"]
    # 0.26 brings Triton 3.6.
    pins = RELEASES["3.6"] if release == "0.26" else []
    session.install(f"vllm=={release}.*", *pins, "hypothesis", "pluggy", "pytest")
    session.install("--no-deps", *(f"--editable={package}" for package in PACKAGES))
    session.run("pytest", "-m", "vllm", "tests/vllm_engine", *options)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy and the import linter on the source."""
    session.install(TORCH, "hatchling", "import-linter", "matplotlib", "mypy", "pluggy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    sources = os.pathsep.join(f"{package}/src" for package in PACKAGES)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})


@nox.session
def install(session: nox.Session) -> None:
    """Install the packages by every route, each in a new environment outside the checkout."""
    session.install(TORCH)
    session.install("build", "hatchling", "hypothesis", "pytest-xdist", "uv", *RELEASES["3.9"][:2])
    session.run(*PARALLEL, "-m", "install", "tests/test_install.py", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Build every sdist and wheel into dist/."""
    session.install("build")
    for package in [".", *PACKAGES]:
        session.run("python", "-m", "build", "--outdir", "dist", package)


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmark on a GPU."""
    _develop(session, "numpy")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)
