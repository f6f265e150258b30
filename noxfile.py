"""Development tasks. `nox --list` shows them; arguments after `--` go to the task's command."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "install"]
nox.options.default_venv_backend = "venv"

PACKAGES = ["common", *sorted(map(str, Path("packages").iterdir()))]
TEST_TOOLS = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]["test"]
PARALLEL = ["pytest", "-n", "auto", "--dist", "worksteal"]
TORCH = "torch==2.13.0"
TRITON = {
    # Its interpreter cannot take a run-time loop bound under a newer numpy.
    "3.6": ["triton==3.6.*", "numpy<2.4"],
    "3.9": ["triton==3.9.*", "numpy"],
}
# Enough to run and compile every kernel again.
SECOND_TRITON = (
    ["-k", "(common or test_types or test_splitting or test_errors) and not ([torch- or [torch])"],
    ["packages"],
)


def _develop(session: nox.Session, *extras: str) -> None:
    session.install(TORCH)
    session.install("pluggy", *TEST_TOOLS, *extras)
    session.install("--no-deps", *(f"--editable={package}" for package in PACKAGES))


@nox.session
@nox.parametrize("triton", list(TRITON), ids=[f"triton{version}" for version in TRITON])
def tests(session: nox.Session, triton: str) -> None:
    """Test all packages, on the GPU or else in Triton's interpreter, and compile for every card."""
    _develop(session, *TRITON[triton])
    if session.posargs:
        session.run("pytest", *session.posargs)
        return
    interpreted, compiled = ([], []) if triton == "3.6" else SECOND_TRITON
    session.run(*PARALLEL, "-m", "not (install or offline or large)", *interpreted)
    session.run("pytest", "-m", "large")
    session.run(*PARALLEL, "-m", "offline", *compiled, env={"TRITON_INTERPRET": "0"})


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code and mypy on the source."""
    session.install(TORCH, "hatchling", "matplotlib", "mypy", "pluggy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def install(session: nox.Session) -> None:
    """Install the packages by every route, each in a new environment outside the checkout."""
    session.install(TORCH)
    session.install("build", "pluggy", *TRITON["3.9"], *TEST_TOOLS)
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
