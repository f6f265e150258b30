"""Every way to install, each into a new environment outside the checkout.

The environments borrow torch and the other dependencies from the one that runs the tests, which
must not hold our packages. `nox -s install` sets that up.
"""

import email
import itertools
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
OP_PACKAGES = sorted(path.name for path in (ROOT / "packages").iterdir())
OPS = {
    "eva-ops": ["eva_agg", "eva_attention", "eva_decode", "eva_prep_kv"],
    "wy-ops": ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "wy_prepare"],
    "dplr-ops": [
        "chunk_dplr_delta_rule",
        "chunk_rwkv7",
        "fused_recurrent_dplr_delta_rule",
        "fused_recurrent_rwkv7",
    ],
}
EVA_OPS = OPS["eva-ops"]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder)
        (self.site,) = folder.glob("lib/*/site-packages")
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def python(self, *args):
        return run(self.folder / "bin/python", *args, cwd=self.folder)

    def install(self, *args):
        self.python("-m", "pip", "install", *args)

    def distributions(self):
        return {p.name.split("-")[0].replace("_", "-") for p in self.site.glob("*.dist-info")}

    def ops(self):
        return [line.split()[0] for line in self.python("-m", "opregistry", "list").splitlines()]

    def assert_has_alone(self, package):
        assert self.distributions() == {package, "ops-common"}
        assert self.ops() == OPS[package]
        assert "{0} of {0} ops passed".format(len(OPS[package])) in self.python(
            "-m", "opregistry", "check"
        )


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """The working tree, uncommitted changes too, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"]:
        run("git", *command, cwd=folder)
    return folder


def test_from_wheels(environment, checkout, tmp_path):
    """`build` makes each wheel from its sdist, so this proves the sdists too."""
    dist = tmp_path / "dist"
    for package in [".", "common", *(f"packages/{name}" for name in OP_PACKAGES)]:
        run(sys.executable, "-m", "build", "--outdir", dist, package, cwd=checkout)
    wheels = [zipfile.ZipFile(path) for path in dist.glob("*.whl")]
    for a, b in itertools.combinations(wheels, 2):
        assert not set(a.namelist()) & set(b.namelist())
    for wheel in wheels:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        requirements = email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist")
        assert not any("@" in requirement for requirement in requirements)

    environment.install("--no-index", "--find-links", dist, "eva-ops")
    environment.assert_has_alone("eva-ops")
    environment.install("--no-index", "--find-links", dist, "seqops")
    assert environment.distributions() == {"seqops", "ops-common", *OP_PACKAGES}


@pytest.mark.parametrize("package", OP_PACKAGES)
def test_from_a_path(environment, checkout, package):
    environment.install(checkout / "packages" / package)
    environment.assert_has_alone(package)


def test_from_a_git_url(environment, checkout):
    environment.install(f"git+{checkout.as_uri()}#subdirectory=packages/eva-ops")
    environment.assert_has_alone("eva-ops")
    (metadata,) = environment.site.glob("eva_ops-*/METADATA")
    assert f"ops-common @ git+file://localhost{checkout}@" in metadata.read_text()


@pytest.mark.parametrize("source", ["{}", "git+file://{}"], ids=["path", "git"])
def test_the_root_installs_everything(environment, checkout, source):
    environment.install(source.format(checkout))
    assert environment.distributions() == {"seqops", "ops-common", *OP_PACKAGES}
    assert environment.ops() == sorted(itertools.chain(*OPS.values()))


def test_a_third_partys_plugin(environment, checkout):
    environment.install(checkout / "packages/eva-ops")
    environment.install(checkout / "docs/examples/plugin")
    assert environment.ops() == [*EVA_OPS, "running_mean"]
    assert "1 of 1 ops passed" in environment.python("-m", "opregistry", "check", "running_mean")
    inherited = checkout / "tests/contract/test_types.py::test_accurate"
    report = environment.python("-m", "pytest", inherited, "-k", "running_mean and torch")
    assert "3 passed" in report

    (environment.site / "mean_ops/plugin.py").write_text("import no_such_module")
    assert environment.ops() == EVA_OPS
