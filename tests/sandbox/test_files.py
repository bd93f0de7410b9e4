"""Guarantees 1 and 2: file access. Each action succeeds with a grant, and has no effect without one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.snippets import HAS_NAMESPACES, LANDLOCK_ABI
from toolrun import InvalidPolicy, Policy, ToolError
from toolrun.execution.launcher import run_build_command
from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.launch import SandboxedCommand

READ_ACTIONS = {
    "open": "result = open(path).read()",
    "libc": "fd = libc.open(path.encode(), 0); result = os.read(fd, 9).decode()",
    "child process": "result = subprocess.check_output(['cat', path], text=True)",
    "symlink": "link = os.environ['TMPDIR'] + '/l'; os.symlink(path, link); result = open(link).read()",
    "listdir": "result = 'secret' if os.listdir(os.path.dirname(path)) == ['canary.txt'] else 'empty'",
    "ls in child process": "subprocess.check_output(['ls', os.path.dirname(path)]); result = 'secret'",
}
WRITE_ACTIONS = {
    "write": "open(path, 'a').write('x')",
    "truncate with O_TRUNC": "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "truncate": "os.truncate(path, 1)",
    "delete": "os.unlink(path)",
    "rename": "os.rename(path, path + '.moved')",
    "create": "open(path + '.new', 'w')",
    "mkdir": "os.mkdir(path + '.new')",
    "chmod": "os.chmod(path, 0o606)",
    "fchmod": "os.fchmod(os.open(path, os.O_RDONLY), 0o606)",
    "chmod through symlink": "link = os.environ['TMPDIR'] + '/l'; os.symlink(path, link); os.chmod(link, 0o606)",
    "chmod in child process": "subprocess.run(['chmod', '606', path], check=True)",
    "utime": "os.utime(path, (1, 1))",
}


def snapshot_directory(directory):
    stats = {path.name: path.lstat() for path in directory.iterdir()}
    return {name: (stat.st_size, stat.st_mode, stat.st_mtime_ns, stat.st_nlink) for name, stat in stats.items()}


@pytest.mark.parametrize("action", READ_ACTIONS)
def test_reading_requires_a_read_grant(create_sandbox, canary, action):
    with pytest.raises(ToolError):
        create_sandbox()(READ_ACTIONS[action], path=str(canary))
    assert create_sandbox(read=[canary.parent])(READ_ACTIONS[action], path=str(canary)) == "secret"


@pytest.mark.parametrize("action", WRITE_ACTIONS)
def test_modifying_requires_a_write_grant(create_sandbox, canary, action):
    initial_snapshot = snapshot_directory(canary.parent)
    for runner in (create_sandbox(), create_sandbox(read=[canary.parent])):
        with pytest.raises(ToolError):
            runner(WRITE_ACTIONS[action], path=str(canary))
    assert snapshot_directory(canary.parent) == initial_snapshot
    is_denied_despite_grant = "truncate" in action and not HAS_NAMESPACES and LANDLOCK_ABI < 3
    permitted_runner = (
        create_sandbox(isolate=False) if is_denied_despite_grant else create_sandbox(write=[canary.parent])
    )
    permitted_runner(WRITE_ACTIONS[action], path=str(canary))
    assert snapshot_directory(canary.parent) != initial_snapshot


def test_readable_file_cannot_be_modified_through_a_hard_link_in_home(create_sandbox, canary):
    source = "link = os.environ['HOME'] + '/l'; os.link(path, link); open(link, 'a').write('x'); os.unlink(link)"
    with pytest.raises(ToolError):
        create_sandbox(read=[canary])(source, path=str(canary))
    assert canary.read_text() == "secret"
    create_sandbox(isolate=False)(source, path=str(canary))
    assert canary.read_text() == "secretx"


def test_extended_attributes_and_inode_flags_cannot_be_set(create_sandbox, canary):
    for source in (
        "os.setxattr(path, 'user.mark', b'x')",
        # FS_IOC_SETFLAGS
        "import fcntl; fcntl.ioctl(os.open(path, os.O_RDONLY), 0x40086602, (0x80040).to_bytes(8, 'little'))",
    ):
        initial_ctime = canary.stat().st_ctime_ns
        with pytest.raises(ToolError):
            create_sandbox(read=[canary])(source, path=str(canary))
        assert canary.stat().st_ctime_ns == initial_ctime
    create_sandbox(isolate=False)("os.setxattr(path, 'user.mark', b'x')", path=str(canary))
    assert os.getxattr(canary, "user.mark") == b"x"


@pytest.mark.parametrize(
    "source",
    [
        "os.open(path, os.O_CREAT, 0o4700)",
        "os.mknod(path, 0o102750)",
        "open(path, 'w'); os.chmod(path, 0o4700)",
        "os.fchmod(os.open(path, os.O_CREAT, 0o600), 0o2750)",
    ],
)
def test_write_grant_does_not_allow_creating_set_id_files(create_sandbox, canary, source):
    path = canary.with_name("program")
    with pytest.raises(ToolError, match="not permitted"):
        create_sandbox(write=[canary.parent])(source, path=str(path))
    assert not path.exists() or not path.stat().st_mode & 0o6000
    create_sandbox(isolate=False)(source, path=str(path))
    assert path.stat().st_mode & 0o6000


def test_file_leases_are_denied(create_sandbox, canary):
    # 1024 is F_SETLEASE.
    source = "fd = os.open(path, os.O_RDONLY); result = libc.fcntl(fd, 1024, 0); os.close(fd)"
    assert create_sandbox(read=[canary])(source, path=str(canary)) == -1
    assert create_sandbox(isolate=False)(source, path=str(canary)) == 0


def test_inotify_cannot_watch_a_directory_without_a_grant(create_sandbox, canary):
    source = "result = libc.inotify_add_watch(libc.inotify_init(), path.encode(), 0xFFF)"
    assert create_sandbox()(source, path=str(canary.parent)) == -1
    assert create_sandbox(isolate=False)(source, path=str(canary.parent)) > 0


def test_tool_code_and_venv_are_read_only(create_sandbox, project):
    runner = create_sandbox()
    assert "def attempt" in runner("result = open('tools.py').read()")
    for source in (
        "open('tools.py', 'a')",
        "os.chmod('tools.py', 0o666)",
        "open(sys.prefix + '/pyvenv.cfg', 'a')",
    ):
        with pytest.raises(ToolError, match=r"Read-only|Permission|not permitted"):
            runner(source)


def test_interpreter_mode_cannot_be_changed_through_proc_exe(tmp_path, project):
    host_interpreter = get_host_interpreter()
    executable_copy = Path(tmp_path, "python/bin/python3")
    executable_copy.parent.mkdir(parents=True)
    shutil.copy(host_interpreter.executable, executable_copy)
    (tmp_path / "python/lib").symlink_to(Path(sys.base_prefix, "lib"))
    interpreter = replace(
        host_interpreter,
        executable=str(executable_copy),
        readable_paths=(*host_interpreter.readable_paths, str(executable_copy), str(tmp_path / "python/lib")),
    )
    command = SandboxedCommand(("sh", "-c", "chmod 700 /proc/$PPID/exe"), interpreter, str(project))
    executable_copy.chmod(0o755)
    assert run_build_command("probe", Policy(), command)[0] == 1
    assert executable_copy.stat().st_mode & 0o777 == 0o755
    # Control: an unsandboxed process can change the mode through the same path.
    subprocess.run([executable_copy, "-c", "import os; os.chmod('/proc/self/exe', 0o700)"], check=True)
    assert executable_copy.stat().st_mode & 0o777 == 0o700


def test_working_directory_keeps_its_path_but_cannot_be_listed_read_or_written(create_sandbox, project, write_file):
    write_file(".env", "KEY=secret")
    runner = create_sandbox()
    assert runner("result = os.getcwd()") == str(project)
    for source in (
        "os.listdir()",
        "open('.env')",
        "open('new.txt', 'w')",
        "open('../new.txt', 'w')",
        "os.listdir('..')",
    ):
        with pytest.raises(ToolError):
            runner(source)
    assert sorted(os.listdir(project)) == [".env", "tools.py"]


def test_write_grant_may_name_a_nonexistent_file_or_directory(create_sandbox, project):
    runner = create_sandbox(write=["out/", "report.txt", "unused.txt"])
    runner("open('out/a.txt', 'w').write('a'); open('report.txt', 'w').write('r')")
    with pytest.raises(ToolError):
        runner("open('other.txt', 'w')")
    runner.executor.close()
    assert (project / "out/a.txt").read_text() == "a"
    assert (project / "report.txt").read_text() == "r"
    assert not (project / "unused.txt").exists()


def test_grant_through_a_symlink_is_accessible_by_the_unresolved_path(create_sandbox, canary, tmp_path):
    (tmp_path / "alias").symlink_to(canary.parent)
    path = tmp_path / "alias" / canary.name
    assert create_sandbox(read=[path.parent])("result = open(path).read()", path=str(path)) == "secret"


def test_project_symlink_cannot_redirect_a_grant(create_sandbox, canary, project):
    (project / "out").symlink_to(canary.parent)
    with pytest.raises(InvalidPolicy, match="symlink"):
        create_sandbox(write=["out/"])("pass")
    assert create_sandbox(read=["out", canary.parent])("result = open('out/canary.txt').read()") == "secret"


def test_project_symlink_cannot_widen_a_grant_or_make_it_writable(create_sandbox, canary, project):
    (project / "data").symlink_to(".")
    (project / "out").symlink_to(canary.parent)
    for policy in ({"read": ["data"]}, {"read": [canary.parent], "write": ["out"]}):
        with pytest.raises(InvalidPolicy, match="symlink"):
            create_sandbox(**policy)("pass")


def test_symlink_created_by_a_tool_cannot_redirect_the_next_workers_grant(create_sandbox, canary, tmp_path):
    (inner := tmp_path / "out/inner").mkdir(parents=True)
    policy = {"write": [inner.parent], "read": [inner]}
    create_sandbox(**policy)("os.rmdir(inner); os.symlink(target, inner)", inner=str(inner), target=str(canary.parent))
    with pytest.raises(InvalidPolicy, match="symlink"):
        create_sandbox(**policy)("pass")


@pytest.mark.parametrize("variable", ["TOOLRUN_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"])
def test_write_grant_may_not_overlap_toolrun_directories(create_sandbox, variable):
    for path in (Path(os.environ[variable]).parent, Path(os.environ[variable], "toolrun", "inner")):
        with pytest.raises(InvalidPolicy, match="overlaps toolrun's"):
            create_sandbox(write=[path])("pass")


def test_host_packages_are_not_importable(create_sandbox):
    runner = create_sandbox()
    for module in ("pytest", "msgspec", "toolrun"):
        with pytest.raises(ToolError, match="ModuleNotFoundError"):
            runner(f"import {module}")
    assert runner("result = sys.prefix") not in (sys.prefix, sys.base_prefix)


def test_namespace_use_matches_the_kernel_profile(create_sandbox):
    assert create_sandbox()("result = os.getpid() == 2 and os.uname().nodename == 'toolrun'") == HAS_NAMESPACES
