"""Every way to install, with pip and with uv, each into a new environment outside the checkout.

The installers see one index, a server on this machine that stands in for a public one. It holds
the build tools, impostors of our packages, and an empty wheel for each other dependency. The
environments borrow the real torch from the one that runs the tests, which must not hold our
packages. `nox -s install` sets that up.
"""

import email
import functools
import http.server
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
OP_PACKAGES = sorted(path.name for path in (ROOT / "packages").iterdir())
FOLDERS = ["common", *(f"packages/{name}" for name in OP_PACKAGES)]
OURS = {"seqops", "ops-common", *OP_PACKAGES}
OPS = {
    "ops-common": ["causal_conv1d", "l2norm", "rms_norm_gated"],
    "eva-ops": ["eva_agg", "eva_attention", "eva_decode", "eva_prep_kv"],
    "wy-ops": ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "wy_prepare"],
    "dplr-ops": [
        "chunk_dplr_delta_rule",
        "chunk_kda",
        "chunk_rwkv7",
        "fused_mul_recurrent_rwkv7",
        "fused_recurrent_dplr_delta_rule",
        "fused_recurrent_kda",
        "fused_recurrent_rwkv7",
    ],
}
UV = Path(sysconfig.get_path("scripts"), "uv")
each_tool = pytest.mark.parametrize("tool", ["pip", "uv"])


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout


def requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return [Requirement(line) for line in lines]


def write_empty_wheel(folder, name, version):
    stem = f"{name.replace('-', '_')}-{version}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "".join(f"{stem}.dist-info/{x},,\n" for x in ["METADATA", "WHEEL", "RECORD"]),
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(f"{stem}.dist-info/{file}", text)


class IndexHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        self.server.asked.add(self.path.split("/")[1])


class Environment:
    def __init__(self, folder, index):
        self.folder, self.index = folder, index
        venv.create(folder / ".venv", symlinks=True)
        (self.site,) = folder.glob(".venv/lib/*/site-packages")
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        url = f"http://127.0.0.1:{index.server_port}"
        self.variables = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))},
            "no_proxy": "127.0.0.1",
            "PIP_CACHE_DIR": str(folder / "pip-cache"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": url,
            "UV_CACHE_DIR": str(folder / "uv-cache"),
            "UV_DEFAULT_INDEX": url,
            "UV_NO_CONFIG": "1",
            "UV_PROJECT_ENVIRONMENT": str(folder / ".venv"),
            "VIRTUAL_ENV": str(folder / ".venv"),
        }
        index.asked = set()

    def python(self, *args):
        return run(self.folder / ".venv/bin/python", *args, cwd=self.folder, env=self.variables)

    def uv(self, *args):
        return run(UV, *args, cwd=self.folder, env=self.variables)

    def install(self, tool, *args):
        if tool == "uv":
            self.uv("pip", "install", *args)
        else:
            self.python("-m", "pip", "install", *args)

    def versions(self):
        """Of the installed distributions that have one of our names."""
        pairs = (path.stem.split("-") for path in self.site.glob("*.dist-info"))
        versions = {name.replace("_", "-"): version for name, version in pairs}
        return {name: versions[name] for name in OURS & versions.keys()}

    def ops(self):
        return [line.split()[0] for line in self.python("-m", "opregistry", "list").splitlines()]

    def origin(self, module):
        code = f"import importlib.util; print(importlib.util.find_spec({module!r}).origin)"
        return Path(self.python("-c", code).strip())

    def assert_has(self, package):
        """It and what it needs are installed, no more, and none is an impostor."""
        expected = OURS if package == "seqops" else {package, "ops-common"}
        assert self.versions().keys() == expected
        assert all(version.endswith("+seqops") for version in self.versions().values())
        assert self.ops() == sorted(op for name in expected for op in OPS.get(name, []))

    def assert_never_asked_for_ours(self):
        assert "hatchling" in self.index.asked
        assert not OURS & self.index.asked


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


@pytest.fixture
def copy(checkout, tmp_path):
    """A checkout that a test may change or delete."""
    return shutil.copytree(checkout, tmp_path / "a copy", symlinks=True)


@pytest.fixture(scope="session")
def dist(checkout, tmp_path_factory):
    """Every sdist, and the wheel made from it."""
    folder = tmp_path_factory.mktemp("dist")
    for package in ".", *FOLDERS:
        run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, package, cwd=checkout)
    return folder


@pytest.fixture(scope="session")
def index(dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    run(sys.executable, "-m", "pip", "download", "-d", folder, "hatchling", "editables")
    real = {parse_wheel_filename(wheel.name)[0] for wheel in folder.iterdir()}
    for wheel in dist.glob("*.whl"):
        name, version, *_ = parse_wheel_filename(wheel.name)
        # The nearest to ours that a public index accepts, and a newer one.
        for impostor in version.public, "99":
            write_empty_wheel(folder, name, impostor)
        for other in requirements(wheel):
            if other.name not in OURS | real:
                oldest = [x.version for x in other.specifier if x.operator in ("==", ">=")]
                write_empty_wheel(folder, other.name, oldest[0] if oldest else "1")
    for wheel in list(folder.iterdir()):
        page = folder / parse_wheel_filename(wheel.name)[0]
        page.mkdir(exist_ok=True)
        shutil.move(wheel, page)

    handler = functools.partial(IndexHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(tmp_path, index):
    return Environment(tmp_path / "project", index)


def built(dist, package, suffix):
    (file,) = dist.glob(f"{package.replace('-', '_')}-*{suffix}")
    return file


def git_url(checkout, package):
    subdirectory = "" if package == "seqops" else f"#subdirectory=packages/{package}"
    return f"git+{checkout.as_uri()}{subdirectory}"


@each_tool
def test_a_bare_name_would_get_an_impostor(environment, tool):
    """So the other tests have something to avoid."""
    environment.install(tool, *OURS)
    assert environment.versions() == dict.fromkeys(OURS, "99")


@each_tool
def test_the_root_from_a_checkout(environment, copy, tool):
    environment.install(tool, f"{copy}[examples,test]")
    shutil.rmtree(copy)
    environment.assert_has("seqops")
    environment.assert_never_asked_for_ours()


@pytest.mark.parametrize(
    ("tool", "package"), [("pip", "wy-ops"), *(("uv", name) for name in OP_PACKAGES)]
)
def test_one_package_from_a_checkout(environment, copy, tool, package):
    environment.install(tool, copy / "packages" / package)
    shutil.rmtree(copy)
    environment.assert_has(package)
    environment.assert_never_asked_for_ours()
    report = environment.python("-m", "opregistry", "check")
    assert "{0} of {0} ops passed".format(len(OPS[package] + OPS["ops-common"])) in report


@each_tool
@pytest.mark.parametrize("package", ["seqops", "eva-ops"])
def test_from_a_git_url(environment, checkout, tool, package):
    environment.install(tool, git_url(checkout, package))
    environment.assert_has(package)
    environment.assert_never_asked_for_ours()
    (source,) = environment.site.glob("ops_common-*/direct_url.json")
    assert run("git", "rev-parse", "HEAD", cwd=checkout).strip() in source.read_text()


@each_tool
def test_editable(environment, checkout, tool):
    environment.install(tool, "-e", checkout / "packages/wy-ops")
    environment.assert_has("wy-ops")
    assert environment.origin("wy_ops").is_relative_to(checkout)
    environment.install(tool, "--no-deps", "-e", checkout / "common")
    assert environment.origin("ops_common").is_relative_to(checkout)
    environment.assert_never_asked_for_ours()


def test_uv_sync_installs_everything_and_follows_edits(environment, copy):
    environment.uv("sync", "--project", copy)
    environment.assert_has("seqops")
    sources = list(copy.glob("**/src/*/__init__.py"))
    for source in sources:
        source.write_text("# edited")
    environment.uv("sync", "--project", copy)
    assert {environment.origin(x.parent.name).read_text() for x in sources} == {"# edited"}
    environment.assert_never_asked_for_ours()


@pytest.mark.parametrize("package", ["seqops", "dplr-ops"])
def test_uv_add_with_a_git_url(environment, checkout, package):
    environment.uv("init", "--bare")
    environment.uv("add", git_url(checkout, package))
    environment.assert_has(package)
    # uv takes another path once it has the metadata in its cache.
    environment.uv("sync", "--upgrade")
    environment.assert_has(package)
    environment.assert_never_asked_for_ours()


def test_wheels_share_no_file_and_pin_each_other(dist):
    wheels = list(dist.glob("*.whl"))
    for a, b in itertools.combinations(map(zipfile.ZipFile, wheels), 2):
        assert not set(a.namelist()) & set(b.namelist())
    (version,) = {parse_wheel_filename(wheel.name)[1] for wheel in wheels}
    pins = {str(x.specifier) for wheel in wheels for x in requirements(wheel) if x.name in OURS}
    assert version.local
    assert pins == {f"=={version}"}


@each_tool
def test_from_wheels(environment, dist, tool):
    environment.install(tool, "--find-links", dist, built(dist, "eva-ops", ".whl"))
    environment.assert_has("eva-ops")
    environment.install(tool, "--upgrade", *dist.glob("*.whl"))
    environment.assert_has("seqops")


@each_tool
@pytest.mark.parametrize(
    ("package", "suffix"), [("seqops", ".whl"), ("wy-ops", ".whl"), ("wy-ops", ".tar.gz")]
)
def test_a_lone_file_takes_nothing_from_the_index(environment, dist, tool, package, suffix):
    with pytest.raises(RuntimeError, match=r"(ops-common|-ops)==\S+\+seqops"):
        environment.install(tool, built(dist, package, suffix))
    assert environment.versions() == {}


@each_tool
def test_an_installed_impostor_is_replaced(environment, dist, tool):
    wheel = built(dist, "wy-ops", ".whl")
    environment.install(tool, f"ops-common=={parse_wheel_filename(wheel.name)[1].public}")
    environment.install(tool, "--find-links", dist, wheel)
    environment.assert_has("wy-ops")


def test_a_third_partys_plugin(environment, checkout):
    plugin = checkout / "docs/examples/plugin"
    with pytest.raises(RuntimeError, match=r"ops-common==\S+\+seqops"):
        environment.install("uv", plugin)
    environment.install("uv", checkout / "packages/eva-ops")
    environment.install("pip", plugin)
    assert environment.ops() == sorted([*OPS["ops-common"], *OPS["eva-ops"], "running_mean"])
    assert "1 of 1 ops passed" in environment.python("-m", "opregistry", "check", "running_mean")
    inherited = checkout / "tests/contract/test_types.py::test_accurate"
    report = environment.python("-m", "pytest", inherited, "-k", "running_mean and torch")
    assert "3 passed" in report

    (environment.site / "mean_ops/plugin.py").unlink()
    assert environment.ops() == sorted(OPS["ops-common"] + OPS["eva-ops"])
