"""A project's own package has its real name, reads its metadata, and lists its modules."""

import pytest

from toolrun import Executor, Policy, ToolError, ToolResolver

PROJECT_TABLE = "[project]\nname = 'My-Shop'\n"
PLUGIN_TOOL = """
import importlib, pkgutil, shop
def load_plugins():
    modules = pkgutil.walk_packages(shop.__path__, "shop.")
    return {module.name: importlib.import_module(module.name).__name__ for module in modules}
"""


def call_tool(name, **options):
    with Executor(**options) as executor:
        return executor.call(name, {})


@pytest.mark.parametrize(
    ("manifest", "expected_version"),
    [
        (PROJECT_TABLE + "version = '1.2'", "1.2"),
        ("[tool.poetry]\nname = 'my-shop'\nversion = '1.3'", "1.3"),
        (PROJECT_TABLE + "dynamic = ['version']\n[tool.hatch.version]\npath = 'src/shop/about.py'", "1.4"),
        (PROJECT_TABLE + "[tool.setuptools.dynamic]\nversion = {attr = 'shop.about.__version__'}", "1.4"),
        (PROJECT_TABLE + "dynamic = ['version']\n[tool.setuptools_scm]", "0+unknown"),
    ],
)
def test_package_reads_its_own_version(write_file, manifest, expected_version):
    write_file("pyproject.toml", manifest)
    write_file("src/shop/about.py", "__version__ = '1.4'")
    write_file("src/shop/__init__.py", "from importlib.metadata import version\nVERSION = version('my_shop')")
    write_file("tools.py", "import shop\ndef get_version(): return shop.VERSION")
    assert call_tool("get_version").value == expected_version


@pytest.mark.parametrize("version", ["1.4", "attr: shop.about.__version__"])
def test_package_reads_its_version_from_setup_config(write_file, version):
    write_file("setup.cfg", f"[metadata]\nname = shop\nversion = {version}")
    write_file("shop/about.py", "__version__ = '1.4'")
    write_file("tools.py", "from importlib.metadata import version\ndef get_version(): return version('shop')")
    assert call_tool("get_version").value == "1.4"


@pytest.mark.parametrize("parent", ["", "src/"])
def test_package_discovers_and_imports_its_modules(write_file, parent):
    for name in ("__init__.py", "a.py", "nested/__init__.py", "nested/b.py", "data.json"):
        write_file(f"{parent}shop/{name}", "")
    write_file("tools.py", PLUGIN_TOOL)
    result = call_tool("load_plugins")
    assert result.value == {name: name for name in ("shop.a", "shop.nested", "shop.nested.b")}
    assert not result.denied


def test_listing_names_only_modules_unless_directory_is_granted(write_file, project):
    source = """
import glob, os, pathlib
def list_files():
    directory = pathlib.Path(__file__).parent
    results = os.listdir(directory), directory.iterdir(), directory.glob("*.py"), glob.glob(f"{directory}/*")
    return [sorted(map(os.path.basename, paths)) for paths in results]
"""
    write_file("shop/__init__.py", source)
    write_file("shop/a.py", "")
    write_file("shop/customers.csv", "")
    write_file("tools.py", "import shop\ndef list_files(): return shop.list_files()")
    assert call_tool("list_files").value == [["__init__.py", "a.py"]] * 4
    assert "customers.csv" in call_tool("list_files", policy=Policy(read=[project / "shop"])).value[0]


def test_listing_of_data_files_is_denied(write_file):
    write_file("shop/__init__.py", "import pkgutil\nNAMES = list(pkgutil.iter_modules(__path__))")
    write_file("shop/data.json", "")
    write_file("tools.py", "import os, shop\ndef list_data(): return os.listdir(shop.__path__[0])")
    with pytest.raises(ToolError, match="allow-read"):
        call_tool("list_data")


def test_listed_modules_are_in_grant_hash_but_not_in_fallback_hash(write_file):
    def compute_hashes():
        group = ToolResolver().find_tool("load_plugins").get_group(group_by_file=True)
        return [candidate.compute_grant_hash() for candidate in (group, *group.get_fallback_groups())]

    write_file("tools.py", PLUGIN_TOOL)
    write_file("shop/__init__.py", "")
    write_file("shop/a.py", "")
    grant_hash, fallback_hash = compute_hashes()
    write_file("shop/a.py", "import six")
    assert compute_hashes()[0] != grant_hash
    assert compute_hashes()[1] == fallback_hash
