import os
import shutil
import subprocess
import sys

import psutil
import pytest

from support.package_samples import build_python_package, build_script_package, write_files
from toolrun import Executor, InvalidPolicy, Policy, SetupError, ToolError, ToolResolver
from toolrun.execution import launcher
from toolrun.permissions.approval import GrantStatus
from toolrun.permissions.grant_store import get_grant_store_path
from toolrun.permissions.permission import Permission


def store_grant(name, tools=None, **targets):
    status = GrantStatus(ToolResolver(tools).find_tool(name))
    status.approve_permissions(
        status.resolve_permission_paths([Permission(kind, target) for kind, target in targets.items()])
    )


def can_read(path="data/a.txt", name="cat", executor=None, **options):
    try:
        if executor:
            return bool(executor.call(name, {"path": str(path)}).value)
        with Executor(**options) as new_executor:
            return can_read(path, name, new_executor)
    except ToolError:
        return False


def append_comment(path):
    path.write_text(path.read_text() + "\n# edited\n")


def test_stored_grant_applies_to_executor_and_adds_to_its_policy(tools_file):
    assert not can_read()
    store_grant("cat", read="data")
    assert can_read()
    assert not can_read("private/a.txt")
    assert can_read(policy=Policy(read="private"))
    assert can_read("private/a.txt", policy=Policy(read="private"))


def test_grant_does_not_apply_to_other_tool_in_same_file(tools_file):
    store_grant("env", read="data")
    assert not can_read()


def test_whole_file_grant_and_revoke_cover_every_tool_of_the_file(tools_file, run_toolrun):
    assert "--whole-file" in run_toolrun("grant", "env", "--allow-read", "data").stderr
    assert "Also granted to: cat, save" in run_toolrun("grant", "env", "--whole-file").stderr
    assert can_read()
    assert run_toolrun("info", "cat", "--json").parse_json()["shares_with"] == ["save", "env"]
    run_toolrun("revoke", "env", "--whole-file")
    assert not can_read()


def test_grant_stored_while_a_worker_runs_neither_spreads_nor_loses_state(tools_file, write_file):
    write_file(
        "tools.py",
        """
        import os
        def cat(path): return open(path).read()
        def cat_granted(path): return open(path).read()
        def set_key(): os.environ["KEY"] = "value"
        def get_key(): return os.environ.get("KEY")
        """,
    )
    with Executor() as executor:
        executor.run("set_key")
        store_grant("cat_granted", read="data")
        assert can_read(name="cat_granted", executor=executor)
        assert not can_read(executor=executor)
        executor.resolver.invalidate()
        assert executor.run("get_key") == "value"


def test_grant_does_not_apply_to_same_code_at_other_location(tools_file, project):
    store_grant("cat", read="data")
    assert not can_read(tools=shutil.copy(tools_file, project / "copy.py"))


def test_grant_applies_to_tools_that_share_state(tools_file, write_file):
    write_file(
        "tools.py",
        """
        seen = []
        def cat(path):
            seen.append(path)
            return open(path).read()
        def history():
            return seen
        """,
    )
    store_grant("history", read="data")
    assert can_read()


@pytest.mark.parametrize("changed_file", ["tools.py", "helper.py"])
def test_changed_code_loses_grant_and_warning_suggests_command(tools_file, write_file, project, caplog, changed_file):
    write_file("helper.py", "def load(path): return open(path).read()")
    write_file("tools.py", "import helper\ndef cat(path): return helper.load(path)")
    store_grant("cat", read="data")
    assert can_read()
    append_comment(project / changed_file)
    assert not can_read()
    assert "toolrun grant cat" in caplog.text


@pytest.mark.parametrize("changed_file", ["code/function.py", "spec.json"])
def test_changed_package_loses_grant(tools_file, project, changed_file):
    source = """
        class AgentSpaceV1Tool:
            def __init__(self, tool_id, tool_data): pass
            def execute(self, data): return open(data["path"]).read()
    """
    package = write_files(project / "package", build_python_package("cat", source))
    store_grant("cat", package, read="data")
    assert can_read(tools=package)
    changed_files = build_python_package("cat", source.replace("pass", "..."), tool_parameters={"steer": "elsewhere"})
    write_files(package, {changed_file: changed_files[changed_file]})
    assert not can_read(tools=package)


def test_running_worker_with_grant_never_runs_changed_binary(project, monkeypatch):
    def build_version(name):
        return build_script_package(body=f"""printf '"%s %s"' {name} "$KEY" > "$2\"""")

    monkeypatch.setenv("KEY", "canary")
    package = write_files(project / "package", build_version("approved"))
    store_grant("script", package, env="KEY")
    with Executor(package) as executor:
        assert executor.run("script") == "approved canary"
        write_files(package, build_version("changed"))
        assert executor.run("script") == "approved canary"
        executor.remove("script")
        assert executor.run("script") == "changed "


def test_worker_restarted_after_edit_loses_grant(tools_file):
    store_grant("cat", read="data")
    with Executor() as executor:
        assert can_read(executor=executor)
        append_comment(tools_file)
        executor.remove("cat")
        assert not can_read(executor=executor)


def test_running_executor_applies_grant_and_revoke_to_next_worker(tools_file, run_toolrun):
    with Executor() as executor:
        assert not can_read(executor=executor)
        store_grant("cat", read="data")
        executor.remove("cat")
        assert can_read(executor=executor)
        run_toolrun("revoke", "cat")
        executor.remove("cat")
        assert not can_read(executor=executor)


def test_code_edited_between_hashing_and_loading_is_not_run(tools_file, monkeypatch):
    start_worker = launcher.start_worker

    def edit_and_start(*arguments, **options):
        tools_file.write_text("def cat(path): return 'edited'")
        return start_worker(*arguments, **options)

    store_grant("cat", read="data")
    monkeypatch.setattr(launcher, "start_worker", edit_and_start)
    with Executor() as executor:
        assert executor.run("cat", {"path": "data/a.txt"}) == "granted"


def test_requirements_changed_between_hashing_and_loading_stop_the_worker(tools_file, monkeypatch):
    # The added line names the worker's process (15 is PR_SET_NAME), to distinguish it from a preforked one.
    tools_file.write_text(tools_file.read_text() + "\nimport ctypes; ctypes.CDLL(None).prctl(15, b'edited-tool')\n")
    start_worker, worker_processes = launcher.start_worker, []

    def edit_and_start(*arguments, **options):
        tools_file.write_text('# /// script\n# requires-python = ">=3.10"\n# ///\n' + tools_file.read_text())
        worker = start_worker(*arguments, **options)
        processes = psutil.process_iter(["name"])
        named_processes = [process for process in processes if process.info["name"] == "edited-tool"]
        worker_processes.extend(process for process in named_processes if psutil.Process() in process.parents())
        return worker

    store_grant("cat", read="data")
    monkeypatch.setattr(launcher, "start_worker", edit_and_start)
    with pytest.raises(SetupError, match="changed while it was loading"):
        can_read()
    assert [process.is_running() for process in worker_processes] == [False]


def test_stored_path_is_independent_of_working_directory(tools_file, project, monkeypatch):
    store_grant("cat", read="data")
    (project / "private/data").mkdir()
    (project / "private/data/a.txt").write_text("secret")
    monkeypatch.chdir(project / "private")
    assert can_read(project / "data/a.txt", tools=tools_file)
    assert not can_read("data/a.txt", tools=tools_file)


@pytest.mark.parametrize("granted_path", ["data", "data/a.txt"])
def test_path_replaced_by_symlink_does_not_redirect_grant(tools_file, project, caplog, granted_path):
    store_grant("cat", read=granted_path)
    shutil.rmtree("data")
    os.symlink("private", "data")
    assert not can_read("data/a.txt")
    assert not can_read("private/a.txt")
    assert f"now resolves to {project}/private" in caplog.text


def test_symlink_alias_works_until_symlink_is_retargeted(tools_file):
    os.symlink("data", "current")
    store_grant("cat", read="current")
    assert can_read("current/a.txt")
    os.unlink("current")
    os.symlink("private", "current")
    assert not can_read("current/a.txt")
    assert can_read("data/a.txt")


def test_deleted_granted_file_does_not_prevent_call(tools_file):
    store_grant("cat", read="private/a.txt")
    store_grant("cat", read="data")
    os.unlink("private/a.txt")
    assert can_read()


@pytest.mark.parametrize(("granted_path", "path"), [("out/", "out/new.txt"), ("new.txt", "new.txt")])
def test_write_grant_accepts_nonexistent_path(tools_file, project, granted_path, path):
    store_grant("save", write=granted_path)
    assert not (project / path).exists()
    with Executor() as executor:
        executor.run("save", {"path": path})
    assert (project / path).read_text() == "saved"


def test_env_grant_stores_only_name_and_policy_value_takes_precedence(tools_file, monkeypatch):
    monkeypatch.setenv("KEY", "first-secret")
    store_grant("env", env="KEY")
    store_grant("env", env="MODE=old")
    store_grant("env", env="MODE=a=b")
    assert "first-secret" not in get_grant_store_path().read_text()
    monkeypatch.setenv("KEY", "second")
    with Executor() as executor:
        assert executor.run("env", {"names": ["KEY", "MODE"]}) == ["second", "a=b"]
    with Executor(policy=Policy(env={"MODE": "mine"})) as executor:
        assert executor.run("env", {"names": ["KEY", "MODE"]}) == ["second", "mine"]


def test_write_grant_for_store_is_rejected(tools_file):
    for path in (get_grant_store_path(), get_grant_store_path().parent.parent):
        with pytest.raises(InvalidPolicy, match="overlaps toolrun's configuration"):
            store_grant("save", write=str(path))
    assert not get_grant_store_path().exists()


def test_store_with_isolate_permission_grants_nothing(tools_file, caplog):
    store_grant("cat", read="data")
    get_grant_store_path().write_text(get_grant_store_path().read_text().replace('"read"', '"isolate"'))
    assert not can_read()
    assert "is corrupt" in caplog.text


def test_call_without_store_does_not_import_stored_grant_modules(tools_file):
    source = (
        "import sys, toolrun; toolrun.Executor().run('env', {'names': []});"
        "print(sorted(name for name in sys.modules if name.startswith('toolrun.permissions.')))"
    )
    # Every call needs these, to resolve the policy's paths, build `Result.denied` and redact credentials.
    module_names = ["credentials", "denials", "path_grants", "redaction", "stream_redaction"]
    expected_modules = [f"toolrun.permissions.{name}" for name in module_names]
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == f"{expected_modules}\n"
    store_grant("env", env="KEY")
    assert "stored_grants" in subprocess.check_output([sys.executable, "-c", source], text=True)
