"""Finding a program, and the files that it may read."""

import shutil
import struct
import subprocess
import sys

import pytest

from toolrun import Executor
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.programs import ProgramUnavailable
from toolrun_worker.paths import is_under_any

pytestmark = pytest.mark.usefixtures("home_directory")
requires_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

# Prints each argument that is a readable file.
PROBE_SCRIPT = '#!/bin/sh\nfor path; do cat "$path" >/dev/null 2>&1 && echo "${path##*/}"; done\n'


def copy_shell(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy("/bin/sh", path)
    return path


def link_binary(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-xc", "-", "-o", path, "-Wl,--no-as-needed", *options], input=source.encode(), check=True)
    return path


@pytest.fixture
def prepend_to_path(monkeypatch):
    return lambda directory: monkeypatch.setenv("PATH", str(directory), prepend=":")


def test_system_program_needs_nothing(prepare_command):
    program = prepare_command("true", "-x")
    assert program.argv == (shutil.which("true"), "-x")
    assert (program.readable_paths, program.symlinks, program.env, program.venv) == ((), {}, {}, None)


@pytest.mark.parametrize(
    ("name", "exit_code", "message"),
    [
        ("missing", 127, "'missing' was not found on PATH"),
        ("./missing", 127, "does not exist"),
        ("/missing/uvx", 127, "does not exist"),
        ("no-shebang", 127, "use './no-shebang'"),
        ("./no-shebang", 126, "Add a `#!` line"),
        ("./data", 126, "chmod"),
        ("/usr", 126, "regular file"),
        ("./bad-interpreter", 127, "interpreter '/missing' of"),
        ("./bad-env", 127, "interpreter 'missing' of"),
        ("./loop", 127, "does not exist"),
    ],
)
def test_unavailable_program(name, exit_code, message, prepare_command, project, write_executable, prepend_to_path):
    prepend_to_path(".")
    write_executable(project / "no-shebang", "echo")
    write_executable(project / "bad-interpreter", "#!/missing")
    write_executable(project / "bad-env", "#!/usr/bin/env -S A=1 missing -x")
    (project / "data").touch()
    (project / "loop").symlink_to("loop")
    with pytest.raises(ProgramUnavailable, match=message) as error:
        prepare_command(name)
    assert error.value.exit_code == exit_code


@pytest.mark.parametrize("argv", [(), ("",), ("true", "a\0")])
def test_invalid_argv(argv, prepare_command):
    with pytest.raises(SetupFailure, match="The command"):
        prepare_command(*argv)


def test_script_gets_symlinks_and_interpreter_but_no_sibling(
    home_directory, write_executable, prepend_to_path, run_command
):
    script = write_executable(home_directory / "app/probe", PROBE_SCRIPT.replace("/bin/sh", "/usr/bin/env myshell"))
    bin_directory = copy_shell(home_directory / ".local/bin/myshell").parent
    (bin_directory / "probe").symlink_to("../../app/probe")
    siblings = [write_executable(directory / "sibling", "#!/bin/sh") for directory in (script.parent, bin_directory)]
    prepend_to_path(bin_directory)
    assert run_command("probe", script, *siblings, home_directory / "secret.so") == "probe"


@requires_compiler
def test_only_linked_libraries_are_readable(home_directory, prepend_to_path, monkeypatch, run_command):
    prefix = home_directory / "app"
    link_binary(home_directory / "other/libleaf.so", "", "-shared")
    link_binary(prefix / "lib/libunrelated.so", "", "-shared")
    link_binary(prefix / "lib/libmiddle.so.1.2", "", "-shared", f"-L{home_directory}/other", "-lleaf")
    (prefix / "lib/libmiddle.so").symlink_to("libmiddle.so.1.2")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{home_directory}/other")
    source = '#include <stdio.h>\nint main(int count, char **argv) { puts(fopen(argv[1], "r") ? "read" : "denied"); }'
    link_binary(prefix / "bin/app", source, f"-L{prefix}/lib", "-lmiddle", "-Wl,-rpath,${ORIGIN}/../lib")
    prepend_to_path(prefix / "bin")
    assert run_command("app", prefix / "lib/libunrelated.so") == "denied"


@pytest.mark.parametrize(
    ("prefix_name", "marker_names"),
    [
        (".nvm/versions/node/v26.0.0", []),
        (".pyenv/versions/3.13.1", []),
        (".local/share/uv/python/cpython-3.13.1-linux-x86_64-gnu", []),
        ("miniforge", ["conda-meta/history"]),
        ("venv", ["pyvenv.cfg", "lib/python3.13/site-packages/module.py"]),
    ],
)
def test_known_prefix_is_readable_except_credentials(
    prefix_name, marker_names, home_directory, write_executable, prepend_to_path, run_command
):
    prefix = home_directory / prefix_name
    readable_names = ["lib/node_modules/npm/index.js", "share/data", "bin/helper"]
    private_names = [
        *("pip.conf", ".condarc", "etc/npmrc", "etc/conda/activate.d/keys.sh", "envs/other/file", "bin/activate"),
        *("lib/node_modules/npm/npmrc", "lib/node_modules/@scope/tool/.env"),
    ]
    paths = [write_executable(prefix / name, "text") for name in (*readable_names, *private_names, *marker_names)]
    (prefix / "include").symlink_to(home_directory)
    prepend_to_path(write_executable(prefix / "bin/probe", PROBE_SCRIPT).parent)
    output = run_command("probe", *paths[: len(paths) - len(marker_names)], prefix / "include/secret.so")
    assert output.split() == ["index.js", "data", "helper"]


@pytest.mark.parametrize("prefix_name", ["home", "home/.local", "project", "unknown"])
def test_other_prefix_is_not_readable(prefix_name, tmp_path, write_executable, prepend_to_path, prepare_command):
    prefix = tmp_path / prefix_name
    script = write_executable(prefix / "bin/probe", PROBE_SCRIPT)
    write_executable(prefix / "share/data", "text")
    if prefix_name != "unknown":
        (prefix / "conda-meta").mkdir()
    prepend_to_path(script.parent)
    assert prepare_command("probe").readable_paths == (str(script),)


def test_pyenv_shim_selects_only_installed_versions(
    home_directory, project, write_executable, prepend_to_path, monkeypatch, prepare_command
):
    root = home_directory / ".pyenv"
    prepend_to_path(write_executable(root / "shims/probe", "#!/bin/sh").parent)
    for version in ("3.12.9", "3.12.10", "3.13.0", "../../private"):
        write_executable(root / "versions" / version / "bin/probe", PROBE_SCRIPT)
    (root / "version").write_text("3.13.0\n")
    assert prepare_command("probe").argv == (f"{root}/versions/3.13.0/bin/probe",)
    (project / ".python-version").write_text("# comment\n../../private\n3.12\n")
    assert prepare_command(root / "shims/probe").argv == (f"{root}/versions/3.12.10/bin/probe",)
    monkeypatch.setenv("PYENV_VERSION", "system")
    with pytest.raises(ProgramUnavailable):
        prepare_command("probe")


def test_project_venv_runs_and_stays_writable_in_a_grant(project, run_command):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    code = "import site; open(site.getsitepackages()[0] + '/new.py', 'w'); print(site.PREFIXES[0])"
    assert "Error" in run_command("venv/bin/python", "-c", code)
    assert run_command("venv/bin/python", "-c", code, write=["."]) == f"{project}/venv"


@pytest.mark.parametrize("directory_name", ["project", "download"])
@pytest.mark.parametrize("target_name", ["secret.so", "private/app", "private/venv/bin/python"])
@pytest.mark.parametrize(
    "template", [None, "#!{}", "#!/usr/bin/env -S {}", "#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n' '''"]
)
def test_planted_reference_is_refused(
    template, target_name, directory_name, tmp_path, home_directory, write_executable, prepare_command
):
    copy_shell(home_directory / "private/app")
    copy_shell(home_directory / "private/venv/bin/python")
    for name in ("pyvenv.cfg", "lib/python3.13/site-packages/module.py"):
        write_executable(home_directory / "private/venv" / name, "")
    path = write_executable(tmp_path / directory_name / "run", (template or "").format(home_directory / target_name))
    if not template:
        path.unlink()
        path.symlink_to(home_directory / target_name)
    with pytest.raises(ProgramUnavailable, match="outside its directory"):
        prepare_command(path)


def test_planted_interpreter_must_be_a_program(project, write_executable, prepare_command):
    write_executable(project / ".env", "TOKEN=1")
    with pytest.raises(ProgramUnavailable, match="not an ELF executable"):
        prepare_command(write_executable(project / "run", "#!.env"))


def test_planted_interpreter_cannot_be_a_script_of_the_user(
    project, home_directory, write_executable, prepend_to_path, prepare_command
):
    prepend_to_path(write_executable(home_directory / "bin/deploy", "#!/bin/bash\nTOKEN=1").parent)
    with pytest.raises(ProgramUnavailable, match="not an ELF executable"):
        prepare_command(write_executable(project / "run", "#!/usr/bin/env -S BASH_ENV=run deploy"))
    path = write_executable(project / "unset", "#!/usr/bin/env -S -u deploy sh")
    assert prepare_command(path).readable_paths == (str(path),)


def test_planted_venv_exposes_only_itself(project, home_directory, write_executable, prepend_to_path, prepare_command):
    prefix = project / "venv"
    write_executable(prefix / "pyvenv.cfg", f"home = {home_directory}\n")
    write_executable(prefix / "lib/python3.13/site-packages/module.py", "")
    prepend_to_path(write_executable(prefix / "bin/probe", PROBE_SCRIPT).parent)
    copy_shell(home_directory / "python3.13")
    (prefix / "bin/python").symlink_to(home_directory / "secret.so")
    (prefix / "share").symlink_to(home_directory)
    assert prepare_command("probe").readable_paths == tuple(f"{prefix}/{name}" for name in ("bin", "lib", "pyvenv.cfg"))


@requires_compiler
def test_planted_rpath_exposes_nothing(project, home_directory, prepare_command):
    for name in ("secret.so", "libprivate.so", "libdata.so"):
        link_binary(project / "build" / name, "", "-shared")
    shutil.copy(project / "build/libprivate.so", home_directory)
    (project / "libdata.so").symlink_to(project / ".env")
    (project / ".env").write_text("TOKEN=1")
    options = ["-Lbuild", "-l:secret.so", "-lprivate", "-ldata", f"-Wl,-rpath,{home_directory}:{project}"]
    executable = link_binary(project / "run", "int main(void) {}", *options)
    assert prepare_command(executable).readable_paths == (str(executable),)


@pytest.mark.parametrize("offset", [64, 2**63, 2**64 - 1])
def test_malformed_elf_headers_are_ignored(offset, project, write_executable, prepare_command):
    path = write_executable(project / "run", "")
    header = b"\x7fELF\x02\x01".ljust(32, b"\0") + struct.pack("<Q16xH6x", offset, 1)
    path.write_bytes(header + struct.pack("<I4xQQ8xQ16x", 2, 1, 0, 2**62))
    assert prepare_command(path).readable_paths == (str(path),)


def test_new_credential_file_is_noticed(home_directory, write_executable, prepare_command):
    prefix = home_directory / ".nvm/versions/node/v26.0.0"
    script = write_executable(prefix / "bin/probe", PROBE_SCRIPT)
    npmrc_path = write_executable(prefix / "lib/node_modules/npm/index.js", "").with_name("npmrc")
    assert is_under_any(str(npmrc_path), prepare_command(script).readable_paths)
    npmrc_path.write_text("_authToken=1")
    assert not is_under_any(str(npmrc_path), prepare_command(script).readable_paths)


def test_replaced_program_is_run(project, write_executable):
    with Executor() as executor:
        for word in ("first", "second"):
            write_executable(project / "new", f"#!/bin/sh\necho {word}").replace(project / "run")
            assert executor.run_command(["./run"], text=True).stdout == f"{word}\n"


def test_requirements_put_programs_on_path(package_index, run_command):
    package_index.add_wheel("demo", entry_points="[console_scripts]\ndemo = demo:main")
    assert run_command("demo", requirements=["demo"]) == "1.0"
    assert run_command("sh", "-c", "demo", requirements=["demo"]) == "1.0"
