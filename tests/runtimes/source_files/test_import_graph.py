"""Resolution of imports to project modules, and how a worker loads those modules."""

import os

import pytest

from toolrun import Executor, SetupError, ToolError, ToolResolver


def run_tool(name="tool", tools=None, **arguments):
    with Executor(tools) as executor:
        return executor.run(name, arguments)


def test_module_is_loaded_with_its_name_package_and_file(write_file, project):
    write_file("src/app/__init__.py", "LOADED = True")
    write_file("src/app/models.py", "from dataclasses import dataclass\n@dataclass\nclass Point:\n x: int")
    path = write_file(
        "src/app/kit/geo.py",
        """
        from __future__ import annotations
        import app
        from ..models import Point
        def tool(point: Point):
            return [__name__, __package__, __file__, app.LOADED, point.x]
        if __name__ == "__main__":
            raise SystemExit
        """,
    )
    assert run_tool(tools=path, point={"x": "2"}) == ["app.kit.geo", "app.kit", str(path), True, 2]
    assert not list(project.rglob("__pycache__"))


@pytest.mark.parametrize("is_package", [False, True])
@pytest.mark.parametrize("is_cwd_outside_project", [False, True])
def test_file_imported_by_several_names_is_one_module(
    write_file, project, tmp_path, monkeypatch, is_package, is_cwd_outside_project
):
    write_file("tools/_helper.py", "import main")
    write_file("tools/lib/deep.py", "X = 1")
    write_file(
        "tools/main.py",
        """
        import importlib, _helper
        from . import _helper as relative
        def tool():
            import tools._helper
            from lib import deep
            return [_helper is relative is tools._helper, deep is importlib.import_module("tools.lib.deep")]
        """,
    )
    if is_package:
        write_file("tools/__init__.py", "")
    if is_cwd_outside_project:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(tmp_path / "elsewhere")
    assert run_tool(tools=project / "tools") == [True, True]


@pytest.mark.parametrize("relative_path", ["calendar.py", "tools/calendar.py", "calendar/tools.py"])
def test_tool_file_does_not_shadow_stdlib_module(write_file, relative_path):
    assert (
        run_tool(tools=write_file(relative_path, "import calendar\ndef tool(): return calendar.isleap(2024)")) is True
    )


def test_module_in_project_root_shadows_stdlib_module(write_file):
    write_file("secrets.py", "KEY = 7")
    write_file("tools.py", "import secrets\ndef tool(): return secrets.KEY")
    assert run_tool() == 7


def test_tools_file_and_tools_directory_coexist(write_file):
    write_file("tools.py", "def base(): return 1")
    write_file("tools/more.py", "from tools import base\ndef tool(): return base() + 1")
    assert [run_tool("base"), run_tool()] == [1, 2]


def test_worker_can_read_only_imported_modules(write_file):
    write_file(".env", "SECRET=1")
    write_file("unused.py", "X = 1")
    write_file("used.py", "X = 1")
    write_file("tools.py", "import used\ndef tool(path: str): return open(path).read()")
    assert run_tool(path="used.py") == "X = 1"
    for path in (".env", "unused.py"):
        with pytest.raises(ToolError):
            run_tool(path=path)


@pytest.mark.parametrize(
    ("create_module", "expected_message"),
    [
        (
            lambda external_directory: os.symlink(external_directory / "helper.py", "helper.py"),
            "outside the project root",
        ),
        (lambda external_directory: os.symlink(external_directory, "helper"), "outside the project root"),
        (lambda external_directory: os.symlink(".env", "helper.py"), "not a .py file"),
        (lambda external_directory: os.mkfifo("helper.py"), "not a regular file"),
        (lambda external_directory: os.symlink("helper.py", "helper.py"), "levels of symbolic links"),
    ],
)
def test_import_of_external_symlink_or_special_file_is_rejected(write_file, tmp_path, create_module, expected_message):
    (external_directory := tmp_path / "external").mkdir()
    for path in (external_directory / "helper.py", external_directory / "__init__.py", write_file(".env", "")):
        path.write_text("SECRET = 1")
    create_module(external_directory)
    write_file("tools.py", "import helper\ndef tool(): return helper.SECRET")
    with pytest.raises(SetupError, match=expected_message):
        run_tool()


@pytest.mark.parametrize("symlink_name", ["tools.py", "tools"])
def test_only_explicit_tools_path_may_resolve_outside_root(project, tmp_path, symlink_name):
    (tmp_path / "tools").mkdir()
    for path in (tmp_path / "tools.py", tmp_path / "tools" / "a.py"):
        path.write_text("def tool(): return 1")
    os.symlink(tmp_path / symlink_name, symlink_name)
    with pytest.raises(SetupError, match="outside the project root"):
        run_tool()
    assert run_tool(tools=symlink_name) == 1
    assert run_tool("text-stats", text="a")["word_count"] == 1


def test_module_above_project_root_is_not_imported(write_file, tmp_path):
    (tmp_path / "above.py").write_text("X = 1")
    write_file("tools.py", "import sys\nsys.path.append('..')\nimport above\ndef tool(): ...")
    with pytest.raises(SetupError, match=r"No module named 'above'.*requirements\.txt"):
        run_tool()


def test_scan_terminates_on_directory_symlink_loop(write_file):
    write_file("tools/a.py", "def tool():\n return 1\n from .x import a\n from .y import a")
    os.symlink(".", "tools/x")
    os.symlink(".", "tools/y")
    assert run_tool() == 1


def test_import_time_exception_reports_file_and_line(write_file):
    write_file("helper.py", "x = 1\nraise ValueError('no key')")
    write_file("tools.py", "import helper\ndef tool(): ...")
    with pytest.raises(SetupError, match=r"(?s)helper\.py\", line 2.*raise ValueError"):
        run_tool()


def test_tool_load_failure_does_not_affect_rest_of_group(write_file):
    write_file(
        "tools.py", "d = []\ndef append_item(): d.append(1)\ndef deleted(): return d\ndeleted = deleted\ndel deleted"
    )
    with Executor() as executor:
        assert executor.resolver.find_tool("append_item").get_group(False).tool_names == ("append_item", "deleted")
        assert executor.run("append_item") is None
        with pytest.raises(SetupError, match="deleted"):
            executor.run("deleted")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_child_imports_project_modules(write_file, method):
    write_file("tools/helper.py", "def _square(x): return x * x")
    write_file(
        "tools/main.py",
        """
        import multiprocessing, helper
        def _work(x): return helper._square(x)
        def tool(method: str):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(_work, [2, 3])
        """,
    )
    assert run_tool(method=method) == [4, 9]


def test_group_key_and_content_hash_change_with_imported_module(write_file):
    write_file("tools.py", "import helper\ndef tool(): ...")
    keys_and_hashes = []
    for source in ("X = 1", "X = 1", "X = 2"):
        write_file("helper.py", source)
        group = ToolResolver().find_tool("tool").get_group(False)
        keys_and_hashes.append((group.key, group.compute_content_hash()))
    assert keys_and_hashes[0] == keys_and_hashes[1]
    assert keys_and_hashes[1][0] != keys_and_hashes[2][0] and keys_and_hashes[1][1] != keys_and_hashes[2][1]


def test_running_worker_imports_module_content_from_startup(write_file):
    write_file("helper.py", "VALUE = 'before'")
    write_file("tools.py", "def import_lazily():\n    import helper\n    return helper.VALUE")
    with Executor() as executor:
        executor.add("import_lazily")
        write_file("helper.py", "VALUE = 'after'")
        assert executor.run("import_lazily") == "before"
