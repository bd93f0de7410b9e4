"""`Policy(deny=...)` and a workspace's `.git` through each interface: errors, combined policies and replaced paths."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import Executor, InvalidArguments, InvalidPolicy, Policy, ToolError, WorkerCrashed, load_policies
from toolrun.permissions import hard_links
from toolrun.supervisor import protected_worker

READ_TOOL_SOURCE = """
def read_text(path: str):
    return open(path).read()
"""
SHELL_SOURCE = "import subprocess; subprocess.run(command, shell=True).returncode"


@pytest.fixture(autouse=True)
def secret_files(write_file):
    for name in (".env", "config/key", "private/key"):
        write_file(name, "secret")
    write_file("notes.txt", "public")


@pytest.fixture
def create_workspace(project):
    with Executor() as executor:
        yield lambda directory=".", **policy: executor.create_workspace(directory=directory, policy=Policy(**policy))


def run_git(*arguments):
    options = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *options, *arguments], check=True, capture_output=True)


def create_repository():
    run_git("init")
    run_git("add", "notes.txt")
    run_git("commit", "-m", "Add notes")


def replace_file(path):
    with open("replacement", "w") as file:
        file.write("new secret")
    os.replace("replacement", path)


def test_denied_access_names_deny_and_suggests_no_grant(create_workspace, write_file):
    write_file("config/tokens/first", "secret")
    workspace = create_workspace(deny=[".env", "config/key", "config/tokens", "private"])
    sources = ["open('.env')", "open('.env', 'w')", "os.listdir('private')", "open('private/new', 'w')"]
    sources += ["os.remove('.env')", "os.rename('config', 'other')", "os.chmod('.env', 0o777)", "os.link('.env', 'x')"]
    sources += ["os.replace('notes.txt', '.env')", "os.symlink('.env', 'alias'); open('alias')"]
    for source in sources:
        with pytest.raises(ToolError, match="`deny` protects") as error_info:
            workspace.run_code(f"import os; {source}")
        assert {denial.kind for denial in error_info.value.denied} == {"deny"}, source
    commands = ["cat .env", "echo x > .env", "ls private", "mv config other", "cd config; cat key", "touch .env"]
    for command in [*commands, "cd config; cat tokens/first"]:
        result = workspace.run_code(SHELL_SOURCE, {"command": command})
        assert result.value != 0
        assert {denial.kind for denial in result.denied} == {"deny"}, result


def test_commands_honor_deny():
    with Executor(policy=Policy(read=["."], deny=[".env"])) as executor:
        result = executor.run_command(["cat", ".env"])
    assert (result.exit_code, [denial.kind for denial in result.denied]) == (1, ["deny"])
    argv = [
        sys.executable,
        "-m",
        "toolrun",
        "sandbox",
        "--allow-write=.",
        "--deny=.env",
        "--",
        "sh",
        "-c",
        "echo >.env",
    ]
    process = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert process.returncode != 0
    assert "`deny` protects" in process.stderr
    assert "--allow" not in process.stderr


def test_no_grant_is_suggested_for_a_hard_link_outside_the_grants(create_executor):
    os.link("private/key", "copy")
    with pytest.raises(ToolError, match="hard link to a file that `deny` protects") as error_info:
        create_executor(READ_TOOL_SOURCE, deny=["private"]).run("read_text", {"path": "copy"})
    assert "--allow" not in str(error_info.value)


def test_deny_overrides_a_stored_grant(create_executor):
    executor = create_executor(READ_TOOL_SOURCE, deny=["private"])
    argv = [sys.executable, "-m", "toolrun", "grant", "read_text", "--allow-read=private/key", "--allow-read=notes.txt"]
    subprocess.run(argv, capture_output=True, check=True)
    assert executor.run("read_text", {"path": "notes.txt"}) == "public"
    with pytest.raises(ToolError, match="`deny` protects"):
        executor.run("read_text", {"path": "private/key"})


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"deny": ["missing"]}, "missing does not exist"),
        ({"deny": [".env"], "isolate": False}, "only the sandbox enforces `deny`"),
        ({"deny": ["/proc/self"]}, "its own /proc"),
        ({"deny": ["/usr"]}, "the worker needs"),
    ],
)
def test_unenforceable_deny_is_refused(project, policy, message):
    with Executor(policy=Policy(**policy)) as executor, pytest.raises(InvalidPolicy, match=message):
        executor.run_code("1")


def test_incomplete_hard_link_search_is_refused(create_workspace, monkeypatch):
    os.link(".env", "copy")
    monkeypatch.setattr(hard_links, "_MAX_SEARCHED_ENTRIES", 2)
    with pytest.raises(InvalidPolicy, match="hard links"):
        create_workspace(deny=[".env"]).run_code("1")


def test_combined_policies_keep_every_deny(write_file, project):
    write_file("tools.py", READ_TOOL_SOURCE)
    write_file("policy.toml", '[defaults]\ndeny = [".env"]\n[tools.read_text]\nread = ["."]\ndeny = ["private"]\n')
    assert set(load_policies("policy.toml")[1]["read_text"].deny) == {f"{project}/.env", f"{project}/private"}
    argv = [sys.executable, "-m", "toolrun", "read_text", "path=config/key", "--policy=policy.toml", "--deny=config"]
    assert "`deny` protects" in subprocess.run(argv, capture_output=True, text=True, check=False).stderr
    with Executor(policy=Policy(deny=[".env"]), policies={"read_text": Policy(read=["."])}) as executor:
        with pytest.raises(ToolError, match="`deny` protects"):
            executor.run("read_text", {"path": ".env"})
        with pytest.raises(InvalidArguments, match="`deny` protects"):
            executor.create_workspace(directory=".", policy=Policy()).read_file(".env")


@pytest.mark.parametrize("change", ["replace", "recreate", "link", "replace parent"])
def test_call_does_not_run_after_a_protected_path_changes(create_workspace, monkeypatch, change):
    monkeypatch.setattr(protected_worker.watchdog, "periodic_tasks", [])
    workspace = create_workspace(deny=["config/key"])
    workspace.run_code("import atexit; atexit.register(lambda: open('leak', 'w').write(open('config/key').read()))")
    if change == "link":
        os.link("config/key", "copy")
    elif change == "recreate":
        os.link("config/key", "copy")
        os.unlink("config/key")
        os.rename("copy", "config/key")
    else:
        if change == "replace parent":
            os.rename("config", "old")
            os.mkdir("config")
        replace_file("config/key")
    with pytest.raises(WorkerCrashed, match="protected path") as error_info:
        workspace.run_code("open('ran', 'w')")
    assert error_info.value.state_lost
    with pytest.raises(ToolError, match="`deny` protects"):
        workspace.run_code("open(path)", {"path": "copy" if change == "link" else "config/key"})
    assert not os.path.exists("ran")
    assert not os.path.exists("leak")


def test_workspace_command_does_not_run_after_a_protected_path_changes(create_workspace, monkeypatch):
    monkeypatch.setattr(protected_worker.watchdog, "periodic_tasks", [])
    create_repository()
    workspace = create_workspace(deny=[".env"])
    assert [denial.kind for denial in workspace.run_command("cat .env").denied] == ["deny"]
    assert [denial.grant for denial in workspace.run_command("git branch new").denied] == [f"{os.getcwd()}/.git/"]
    replace_file(".env")
    with pytest.raises(WorkerCrashed, match="protected path") as error_info:
        workspace.run_command("cp .env leak")
    assert error_info.value.state_lost
    assert [denial.kind for denial in workspace.run_command("cp .env leak").denied] == ["deny"]
    assert not os.path.exists("leak")


def test_stateless_tool_moves_to_a_new_sandbox(create_executor):
    executor = create_executor(READ_TOOL_SOURCE, read=["."], deny=[".env"])
    assert executor.run("read_text", {"path": "notes.txt"}) == "public"
    replace_file(".env")
    with pytest.raises(ToolError, match="`deny` protects"):
        asyncio.run(executor.arun("read_text", {"path": ".env"}))
    replace_file(".env")
    with pytest.raises(ToolError, match="`deny` protects"):
        list(executor.map("read_text", [{"path": ".env"}]))
    os.unlink(".env")
    with pytest.raises(InvalidPolicy, match="does not exist"):
        executor.run("read_text", {"path": "notes.txt"})


def test_background_job_is_killed_without_a_call(create_workspace):
    argv, workspace = build_unique_sleep_argv(), create_workspace(deny=[".env"])
    workspace.run_code("import subprocess; job = subprocess.Popen(argv)", {"argv": argv})
    wait_until(lambda: find_processes(argv))
    replace_file(".env")
    wait_until(lambda: not find_processes(argv))


def test_journals_of_a_denied_database_are_denied(create_workspace):
    with closing(sqlite3.connect("app.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE secrets (value)")
        workspace = create_workspace(deny=["app.db"], write=["app.db"])
        for source in (
            "open('app.db-wal')",
            "open('app.db-journal', 'w')",
            "import sqlite3; sqlite3.connect('app.db')",
        ):
            with pytest.raises(ToolError, match="`deny` protects"):
                workspace.run_code(source)
        assert not [path for path in workspace.list_files() if path.startswith("app.db")]


def test_file_methods_honor_deny(create_workspace, project):
    os.link("private/key", "copy")
    workspace = create_workspace(deny=[".env", "private"])
    for path in (".env", "./private//key", f"{project}/.env", "copy"):
        with pytest.raises(InvalidArguments, match="`deny` protects"):
            workspace.read_file(path)
        with pytest.raises(InvalidArguments, match="`deny` protects"):
            workspace.write_file(path, "changed")
    with pytest.raises(InvalidArguments, match="`deny` protects"):
        workspace.list_files("private")
    assert workspace.list_files() == ["config/key", "notes.txt"]
    copy = workspace.executor.create_workspace(files=[project], policy=workspace.policy)
    assert copy.list_files() == ["project/config/key", "project/notes.txt"]


def test_result_files_omit_denied_paths(project):
    def write_secret():
        """Write to the denied directory from outside the sandbox."""
        (project / "private/new").write_text("secret")

    with Executor(policy=Policy(deny=["private"])) as executor:
        workspace = executor.create_workspace(directory=".", functions={"write_secret": write_secret})
        assert workspace.run_code("write_secret(); open('output', 'w').close()").files == ("output",)


@pytest.mark.parametrize("layout", ["repository", "clone", "worktree", "submodule"])
def test_git_directory_is_read_only_until_it_is_granted(create_workspace, project, layout):
    create_repository()
    directory, git_directory = project / "checkout", project / ".git"
    if layout == "repository":
        directory = project
    elif layout == "clone":
        run_git("clone", ".", "checkout")
        git_directory = directory / ".git"
    elif layout == "worktree":
        run_git("worktree", "add", "checkout")
    else:
        run_git("submodule", "add", str(project), "checkout")
        git_directory = project / ".git/modules/checkout"
    workspace = create_workspace(directory)
    result = workspace.run_code(SHELL_SOURCE, {"command": "echo x >> notes.txt; git status && git diff && git log"})
    assert (result.value, result.denied) == (0, ()), result
    result = workspace.run_code(SHELL_SOURCE, {"command": "git add notes.txt"})
    assert [(denial.kind, denial.grant) for denial in result.denied] == [("write", f"{git_directory}/")]
    path = ".git/config" if (directory / ".git").is_dir() else ".git"
    with pytest.raises(ToolError, match=f"--allow-write {directory}/.git"):
        workspace.run_code("open(path, 'a')", {"path": path})
    with pytest.raises(InvalidArguments, match=f"--allow-write {directory}/.git"):
        workspace.write_file(path, "")
    workspace = create_workspace(directory, write=[f"{git_directory}/"])
    assert workspace.run_code(SHELL_SOURCE, {"command": "git add notes.txt"}).value == 0


def test_git_file_cannot_grant_another_repository(create_workspace, write_file, project):
    create_repository()
    write_file("checkout/.git", f"gitdir: {project}/.git\n")
    assert_unreadable(create_workspace("checkout"), project / ".git/config")


def assert_unreadable(workspace, path):
    with pytest.raises(ToolError, match="--allow-read"):
        workspace.run_code("open(path)", {"path": str(path)})


@pytest.mark.parametrize("target", ["..", "../worktrees/planted"])
def test_checkout_that_imitates_a_git_directory_is_not_readable(create_workspace, write_file, project, target):
    write_file("main/key", "secret")
    write_file("main/HEAD", "")
    write_file("main/config", "worktree = checkout")
    write_file("main/worktrees/planted/gitdir", "../../checkout/.git")
    write_file("main/checkout/.git", f"gitdir: {target}")
    os.symlink(project / "private", "main/objects")
    workspace = create_workspace("main/checkout")
    for path in ("main/key", "private/key"):
        assert_unreadable(workspace, project / path)


def test_worktree_of_a_bare_repository_cannot_read_its_siblings(create_workspace, project):
    create_repository()
    run_git("clone", "--bare", ".", "bare.git")
    for name in ("first", "second"):
        run_git("-C", "bare.git", "worktree", "add", name)
    workspace = create_workspace("bare.git/first")
    result = workspace.run_command("echo x >> notes.txt; git status && git diff && git log")
    assert (result.exit_code, result.stderr, result.denied) == (0, b"", ())
    assert_unreadable(workspace, project / "bare.git/second/notes.txt")


def test_symlink_cannot_redirect_the_back_reference_of_a_worktree(create_workspace, write_file, project):
    create_repository()
    run_git("worktree", "add", "checkout/nested")
    os.rename("checkout/nested/.git", "checkout/.git")
    os.rename("checkout/nested", "checkout/moved")
    os.symlink(".", "checkout/nested")
    assert_unreadable(create_workspace("checkout"), project / ".git/config")


def test_only_a_grant_by_name_makes_part_of_git_writable(create_workspace):
    create_repository()
    os.symlink(".git", "output")
    workspace = create_workspace(write=["output", ".git/objects"])
    workspace.run_code("open('.git/objects/new', 'w').close()")
    with pytest.raises(ToolError, match="--allow-write"):
        workspace.run_code("open('output/config', 'a')")


def test_new_git_directory_is_protected_from_the_next_call(create_workspace):
    workspace = create_workspace()
    with pytest.raises(InvalidArguments, match="--allow-write"):
        workspace.write_file(".git/config", "")
    assert workspace.run_code(SHELL_SOURCE, {"command": "git init"}).value == 0
    with pytest.raises(WorkerCrashed, match=r"protected path .*/\.git"):
        workspace.run_code("1")
    with pytest.raises(ToolError, match="--allow-write"):
        workspace.run_code("open('.git/config', 'a')")
