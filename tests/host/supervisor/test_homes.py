"""Each executor's tools keep their HOME, and cannot read that of another tenant."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from toolrun import Executor, InvalidPolicy, Policy, Secret, SetupError, ToolRegistry, ToolResolver, load_policies
from toolrun.supervisor.homes import HomeSettings, HomeStore, get_home_path, get_homes_directory

SOURCE = """
import os

def append_line(line: str):
    with open(os.path.expanduser("~/lines"), "a+") as file:
        file.write(line)
        file.seek(0)
        return file.read()
"""


@pytest.fixture(autouse=True)
def tools_path(write_file):
    return write_file("tools.py", SOURCE)


def append_line(line, token=None, **options):
    options.setdefault("policy", Policy(env={"API_TOKEN": token} if token else {}))
    with Executor(**options) as executor:
        return executor.run("append_line", {"line": line})


def run_toolrun(*argv):
    return subprocess.check_output([sys.executable, "-m", "toolrun", *argv], text=True).strip().strip('"')


def test_different_credentials_have_separate_homes_with_one_warning_each(caplog):
    tenants = {"a": "token-of-tenant-a", "b": "token-of-tenant-b", "c": None}
    for repetition_count in (1, 2):
        assert [append_line(*tenant) for tenant in tenants.items()] == [name * repetition_count for name in tenants]
    assert ["home=" in record.message for record in caplog.records] == [True, True]
    for path in get_homes_directory().rglob("*"):
        assert b"token-of" not in os.fsencode(path) + (path.read_bytes() if path.is_file() else b"")
        assert path.name == "lines" or not path.stat().st_mode & 0o077


def test_tenant_cannot_open_empty_home_that_another_is_using():
    with Executor(policy=Policy(env={"API_TOKEN": "token-of-tenant-a"})) as executor:
        executor.add("append_line")
        assert append_line("b", "token-of-tenant-b") == "b"
    assert append_line("a", "token-of-tenant-a") == "a"
    assert append_line("b", "token-of-tenant-b") == "bb"


def test_credentials_of_any_policy_select_home_but_other_values_do_not():
    assert append_line("a", policy=Policy(env={"REGION": "region-one"})) == "a"
    assert append_line("b", policy=Policy(env={"REGION": "region-two"})) == "ab"
    assert append_line("c", policies={"other": Policy(env={"DATABASE": "postgres://user:one@host/db"})}) == "c"


def test_secret_value_from_code_selects_the_same_home_as_in_env(monkeypatch):
    def build_policy(value):
        return Policy(secrets={"API_TOKEN": Secret(["a.example"], value)})

    monkeypatch.setenv("API_TOKEN", "token-from-environment")
    assert [append_line("a"), append_line("b", "token-of-tenant-b")] == ["a", "b"]
    assert append_line("a", policy=build_policy(None)) == "aa"
    assert append_line("b", policy=build_policy("token-of-tenant-b")) == "bb"
    assert append_line("c", policy=build_policy("short")) == "c"


def test_existing_home_goes_to_first_executor_that_opens_it(tools_path):
    home = Path(get_home_path(str(tools_path)))
    home.mkdir(parents=True)
    (home / "lines").write_text("old ")
    assert append_line("b", "token-of-tenant-b") == "old b"
    assert append_line("a", "token-of-tenant-a") == "a"
    assert append_line("b", "token-of-tenant-b") == "old bb"


def test_flags_files_and_inherited_variables_keep_one_home(write_file, monkeypatch):
    write_file("policy.toml", '[defaults]\nenv = {API_TOKEN = "token-from-policy-file"}')
    write_file("secrets.env", "API_TOKEN=token-from-env-file")
    monkeypatch.setenv("API_TOKEN", "token-from-environment")
    run_toolrun("append_line", "line=a", "--allow-env", "API_TOKEN=token-from-flag")
    run_toolrun("append_line", "line=b", "--env-file", "secrets.env", "--policy", "policy.toml")
    append_line("c", policy=load_policies("policy.toml")[0])
    assert append_line("d", policy=Policy(env=["API_TOKEN"])) == "abcd"


def test_explicit_directory_overrides_credentials(caplog):
    assert append_line("a", "first-token", home="tenants/a") == "a"
    assert append_line("b", "first-token", home=Path("tenants/b")) == "b"
    assert append_line("a", "second-token", home="tenants/a") == "aa"
    assert run_toolrun("--home", "tenants/a", "append_line", "line=a") == "aaa"
    assert not caplog.records and not get_homes_directory().exists()


@pytest.mark.parametrize("home", ["", 1, "a\0b", "tools.py"])
def test_invalid_directory_is_rejected(home):
    with pytest.raises(InvalidPolicy, match="`home` must be"):
        Executor(home=home)


@pytest.mark.parametrize("pattern", ["*", "*/home"])
def test_symlink_in_explicit_directory_is_not_followed(write_file, pattern):
    append_line("a", home="homes")
    (path,) = Path("homes").glob(pattern)
    shutil.rmtree(path)
    path.symlink_to(write_file("private/lines", "private").parent)
    with pytest.raises(SetupError, match="Not a directory"):
        append_line("b", home="homes")
    assert os.listdir("private") == ["lines"]


def test_empty_home_is_removed_with_its_owner(write_file):
    write_file("tools.py", "def append_line(line): return line")
    append_line("a", "token-of-tenant-a")
    assert os.listdir(get_homes_directory()) == [".key"]
    assert ".key" not in run_toolrun("cache")


def write_tool_file(write_file, name, imports_store):
    """Write a file whose tool `name` appends to HOME. The files that import `_store` share a worker."""
    source = SOURCE.replace("append_line", name) + f"def get_{name}_region(): return os.environ.get('REGION')\n"
    write_file("tools/_store.py", "import sqlite3\ndef connect(path): return sqlite3.connect(path)")
    write_file(f"tools/{name}.py", ("import _store" if imports_store else "") + source)


def append_with_tools(line, *names, **options):
    with Executor("tools", **options) as executor:
        return [executor.run(name, {"line": line}) for name in names]


@pytest.mark.parametrize("options", [{}, {"home": "homes"}, {"policy": Policy(env={"TOKEN": "token-of-tenant"})}])
def test_editing_other_files_never_moves_home(write_file, caplog, options):
    write_tool_file(write_file, "second", imports_store=True)
    assert append_with_tools("1", "second", **options) == ["1"]
    write_tool_file(write_file, "first", imports_store=True)
    assert append_with_tools("2", "first", "second", **options) == ["12", "122"]
    os.unlink("tools/second.py")
    assert append_with_tools("3", "first", **options) == ["1223"]
    write_tool_file(write_file, "another", imports_store=True)
    assert append_with_tools("4", "another", **options) == ["12234"] and not caplog.records


def test_file_that_shared_only_an_empty_home_gets_its_own(write_file):
    write_tool_file(write_file, "first", imports_store=True), write_tool_file(write_file, "second", imports_store=True)
    with Executor("tools") as executor:
        executor.add("first")
    write_tool_file(write_file, "second", imports_store=False)
    assert append_with_tools("1", "first", "second") == ["1", "1"]


@pytest.mark.parametrize("policies", [{}, {"get_first_region": Policy(env={"REGION": "north"})}])
def test_files_with_separate_homes_keep_them_with_one_warning(write_file, caplog, policies):
    names = ("first", "second")
    for name in names:
        write_tool_file(write_file, name, imports_store=True)
        home = Path(get_home_path(os.path.abspath(f"tools/{name}.py")))
        home.mkdir(parents=True)
        (home / "lines").write_text(name)
    write_tool_file(write_file, "third", imports_store=True)
    assert append_with_tools("1", *names, "third", policies=policies) == ["first1", "second1", "first11"]
    assert append_with_tools("2", "third", *names, policies=policies) == ["first112", "first1122", "second12"]
    (record,) = caplog.records
    assert all(get_home_path(os.path.abspath(f"tools/{name}.py")) in record.message for name in names)


def test_file_keeps_released_home_of_first_file_with_which_it_shares_variable(write_file):
    write_file("tools/_items.py", "ITEMS = []")
    for name in ("first", "second"):
        source = SOURCE.replace("append_line(line: str):", f"{name}(line: str):\n    ITEMS.append(line)")
        write_file(f"tools/{name}.py", f"from _items import ITEMS{source}")
    home = Path(get_home_path(os.path.abspath("tools/first.py")))
    home.mkdir(parents=True)
    (home / "lines").write_text("old ")
    assert append_with_tools("1", "second") == ["old 1"]
    os.unlink("tools/first.py")
    assert append_with_tools("2", "second") == ["old 12"]


def test_registered_function_keeps_home_when_another_is_registered_before_it():
    def append_line(line):
        with open(os.path.expanduser("~/lines"), "a+") as file:
            file.write(line)
            file.seek(0)
            return file.read()

    for names, expected in [(["second"], "1"), (["first", "second"], "11"), (["first"], "111")]:
        registry = ToolRegistry()
        for name in names:
            registry.register_function(name, append_line)
        with Executor(resolver=ToolResolver(registry=registry)) as executor:
            assert executor.run(names[0], {"line": "1"}) == expected


def test_opening_one_of_several_used_homes_fails_with_remedy(tmp_path):
    store, locations = HomeStore(HomeSettings(str(tmp_path / "homes"))), ("/first.py", "/second.py")
    for location in locations:
        home = store.open_home((location,))
        os.makedirs(f"{home.directory}/home/data")
        home.release_lock()
    with pytest.raises(OSError, match=r'scope="tool".*home=') as caught:
        store.open_home(locations)
    assert all(store.find_used_home(location) in str(caught.value) for location in locations)
