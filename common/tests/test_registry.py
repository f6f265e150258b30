import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import opregistry
from opregistry import OpSpec, hookimpl
from opregistry.__main__ import main
from opregistry._registry import installed

PLUGIN = """
import torch
from opregistry import OpSpec, hookimpl
from ops_common.testing import Example

def op(v): return {body}
def reference(v): return 2 * v
def example(sizes, dtype): return Example({{"v": torch.randn(5, dtype=dtype)}})

@hookimpl
def opregistry_ops():
    paths = {{n: f"{{__name__}}:{{n}}" for n in ("reference", "example")}}
    return [OpSpec(name="{name}", summary="Doubles", target=f"{{__name__}}:op", **paths)]
"""


@pytest.fixture(autouse=True)
def fresh_registry():
    installed.cache_clear()
    yield
    installed.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip would. tests/test_install.py uses pip itself."""
    modules = []

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[opregistry]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        modules.append(name)
        return info

    yield add
    for name in modules:
        sys.modules.pop(name, None)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["opregistry", *args])
        return main(), "".join(capsys.readouterr())

    return run


def plugin_of(*names, target="math:sqrt"):
    specs = [
        OpSpec(name=n, summary="", target=target, reference="a:b", example="a:b") for n in names
    ]
    return SimpleNamespace(opregistry_ops=hookimpl(lambda: specs))


def test_get_returns_the_function_itself():
    import eva_ops

    assert opregistry.get("eva_agg") is eva_ops.eva_agg
    assert opregistry.spec("eva_agg").target == "eva_ops:eva_agg"


def test_listing_imports_neither_torch_nor_triton():
    code = """
        import sys, opregistry.__main__
        opregistry.__main__.main()
        print({"torch", "triton"} & set(sys.modules))
    """
    output = subprocess.check_output(
        [sys.executable, "-c", textwrap.dedent(code), "list"], text=True
    )
    assert "eva_attention" in output
    assert output.endswith("set()\n")


def test_an_unknown_name_gets_close_matches():
    with pytest.raises(LookupError, match=r"'eva_atention'.*close matches: eva_attention"):
        opregistry.get("eva_atention")


@pytest.mark.parametrize("name", ["eva_agg", "eva_attention", "eva_prep_kv", "eva_ag"])
def test_one_of_our_ops_names_its_package(name):
    installed().offers.clear()
    with pytest.raises(LookupError, match=r"install eva-ops from the seqops repository"):
        opregistry.get(name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("raise SystemExit('needs a licence')", "needs a licence"),
        ("def opregistry_ops(): return []", "@hookimpl"),
        ("import opregistry\n@opregistry.hookimpl\ndef opregistry_op(): ...", "unknown hook"),
        ("import opregistry\n@opregistry.hookimpl\ndef opregistry_ops(): 1 / 0", "ZeroDivision"),
        ("import opregistry\n@opregistry.hookimpl\ndef opregistry_ops(): return [1]", "OpSpecs"),
    ],
)
def test_a_broken_plugin_costs_only_its_own_ops(install, command, source, cause):
    install("cracked", source)
    install("sound", PLUGIN.format(name="double", body="2 * v"))
    assert opregistry.get("double")(4) == 8
    assert "eva_agg" in opregistry.names()
    with pytest.raises(LookupError, match=f"cracked.*{cause}"):
        opregistry.get("its_op")
    status, output = command("list")
    assert status == 0
    assert "warning: the plugin of cracked" in output


@pytest.mark.parametrize(
    "content",
    [
        b"[opregistry]\ncracked\n",
        b"[console_scripts]\nno equals sign\n",
        b"[opregistry]\ncracked = cracked\n[console_scripts\n",
        b"[opregistry]\ncracked = not a module!\n",
        b"[opregistry]\ncracked =\n",
        b"[opregistry]\ncracked = caf\xe9\n",
        "[opregistry]\ncracked = cracked\n".encode("utf-16"),
    ],
    ids=["no value", "other group", "cut short", "bad value", "empty value", "latin-1", "utf-16"],
)
def test_malformed_entry_points_cost_only_their_own_ops(install, command, content):
    ours = opregistry.names()
    installed.cache_clear()
    info = install("cracked", PLUGIN.format(name="lost", body="v"))
    (info / "entry_points.txt").write_bytes(content)
    install("sound", PLUGIN.format(name="double", body="2 * v"))
    assert opregistry.names() == sorted([*ours, "double"])
    assert opregistry.get("double")(4) == 8
    with pytest.raises(LookupError, match="of cracked"):
        opregistry.get("lost")
    status, output = command("list")
    assert status == 0
    assert re.search("warning: .* of cracked", output)


@pytest.mark.parametrize("content", [None, b"", b"Version: 1\n", b"Name: caf\xe9\n"], ids=repr)
def test_a_distribution_with_no_readable_name_keeps_its_ops(install, command, tmp_path, content):
    for name in "first", "second":
        file = install(name, PLUGIN.format(name=name, body="2 * v")) / "METADATA"
        file.unlink()
        if content is not None:
            file.write_bytes(content)
    assert {"first", "second", "eva_agg"} <= set(opregistry.names())
    assert opregistry.get("first")(4) == 8
    assert f"a nameless distribution in {tmp_path}" in command("list")[1]


def test_an_empty_metadata_folder_is_no_problem(tmp_path, monkeypatch):
    (tmp_path / "leftover-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "eva_agg" in opregistry.names()
    assert installed().broken == []


def test_a_distribution_hides_its_namesake_later_on_the_path(install):
    info = install("newer", PLUGIN.format(name="eva_agg", body="2 * v"))
    (info / "METADATA").write_text("Name: Eva_Ops\nVersion: 2\n")
    assert opregistry.get("eva_agg")(4) == 8
    assert "eva_attention" not in opregistry.names()


def test_an_import_that_trips_on_malformed_entry_points_names_their_owner(install, tmp_path):
    """torch and Triton read every distribution's entry points as they are imported."""
    (install("cracked", "") / "entry_points.txt").write_text("[console_scripts]\nno value\n")
    (tmp_path / "scanner.py").write_text("import importlib.metadata as m\nm.entry_points()")
    opregistry.register(plugin_of("scan", target="scanner:op"))
    with pytest.raises(ImportError, match=r"'scan'.*entry_points.txt of cracked"):
        opregistry.get("scan")


def test_two_providers_of_a_name_are_both_named(install):
    install("rival", PLUGIN.format(name="eva_agg", body="v"))
    with pytest.raises(LookupError, match=r"(?=.*rival)(?=.*eva-ops)"):
        opregistry.get("eva_agg")
    assert callable(opregistry.get("eva_attention"))


def test_register_adds_all_of_a_plugin_or_nothing():
    for _ in range(2):
        opregistry.register(plugin_of("root"))
    assert opregistry.get("root")(9) == 3
    with pytest.raises(ValueError, match=r"'eva_agg'.*eva-ops"):
        opregistry.register(plugin_of("other", "eva_agg"))
    assert "other" not in opregistry.names()
    assert opregistry.spec("eva_agg").target == "eva_ops:eva_agg"


def test_a_bad_target_is_named():
    with pytest.raises(ValueError, match=r"target.*module:name"):
        plugin_of("root", target="sqrt")
    opregistry.register(plugin_of("root", target="math:absent"))
    with pytest.raises(ImportError, match=r"'root'.*absent"):
        opregistry.get("root")


def test_info(command):
    status, output = command("info", "eva_agg")
    assert status == 0
    assert "eva-ops" in output
    assert "window_size=2048" in output
    assert command("info", "nothing") == (1, "error: no op is named 'nothing'\n")


@pytest.mark.parametrize(
    ("body", "status", "sign"),
    [
        ("2 * v", 0, "1 of 1 ops passed"),
        ("2.1 * v", 1, "ABOVE"),
        ("v + v.detach()", 1, "dv           5.0e-01 ABOVE"),
        ("v * torch.nan", 1, "nan ABOVE"),
        ("2 * v[None]", 1, "inf ABOVE"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("__import__('sys').exit(0)", 1, "SystemExit"),
    ],
)
def test_check_fails_on_any_miss(install, command, body, status, sign):
    install("third", PLUGIN.format(name="double", body=body))
    result = command("check", "double")
    assert result[0] == status
    assert sign in result[1]


def test_check_runs_every_op_and_counts_a_broken_plugin(install, command):
    status, output = command("check")
    assert status == 0
    assert all(f"{name}: ok" in output for name in opregistry.names())
    install("cracked", "import no_such_module")
    installed.cache_clear()
    assert command("check")[0] == 1
