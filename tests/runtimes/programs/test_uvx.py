"""`uvx` commands, against an index on loopback."""

from importlib.metadata import distributions

import pytest

from support.package_index import build_source_tree
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.programs import ConsentRequired, ProgramUnavailable, count_program_arguments

ENTRY_POINTS = "[console_scripts]\ndemo = demo:main\nother = demo:main"


def list_distributions(program):
    return sorted(f"{item.name}=={item.version}" for item in distributions(path=list(program.venv.site_packages)))


def test_package_is_installed_once_and_read_only(package_index, project, write_executable, run_command, empty_cache):
    code = "import sys\ndef main():\n try: open(__file__, 'a')\n except OSError: print(sys.argv[1:])"
    package_index.add_wheel("demo", entry_points=ENTRY_POINTS, files={"demo.py": code})
    (project / "uv.toml").write_text("invalid")
    assert run_command("uvx", "-q", "demo", "--from", "x") == "['--from', 'x']"
    assert any(empty_cache.glob("venvs/*/ready/venv/lib/*/site-packages/__pycache__/demo.*"))
    package_index.requests.clear()
    for launcher in (["uv", "tool", "run"], [write_executable(project / "uvx", "#!/bin/false")]):
        assert run_command(*launcher, "demo@latest") == "[]"
    assert not package_index.requests


def test_versions_and_additional_requirements(package_index, write_file, prepare_command):
    for version in ("1.0", "2.0"):
        package_index.add_wheel("demo", version, entry_points=ENTRY_POINTS)
        package_index.add_wheel("extra", version)
    assert list_distributions(prepare_command("uvx", "demo@1.0")) == ["demo==1.0"]
    program = prepare_command("uvx", "--from=demo", "-p", ">=3.12", "--with", "extra>0,<2,demo<2", "--", "other", "-x")
    assert program.argv == (f"{program.venv.prefix}/bin/other", "-x")
    assert list_distributions(program) == ["demo==1.0", "extra==1.0"]
    write_file("constraints.txt", "demo<2")
    assert list_distributions(prepare_command("uvx", "-c", "constraints.txt", "demo[cli]")) == ["demo==1.0"]
    with pytest.raises(ProgramUnavailable, match=r"no program named 'missing'.*'demo', 'other'"):
        prepare_command("uvx", "--from", "demo==1.0", "missing")
    with pytest.raises(SetupFailure, match=r"Python 3\.99 was requested"):
        prepare_command("uvx", "--python", "3.99", "demo")
    with pytest.raises(SetupFailure, match="Cannot install missing"):
        prepare_command("uvx", "missing")


def test_index_and_path_with_consent(package_index, monkeypatch, project, prepare_command):
    wheel_path = package_index.add_wheel("demo", entry_points=ENTRY_POINTS)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{package_index.url}/empty")
    for arguments in (["--index-url", package_index.url, "demo"], [wheel_path.relative_to(project, walk_up=True)]):
        assert prepare_command("uvx", *arguments).argv[0].endswith("/bin/demo")
    with pytest.raises(SetupFailure, match="Cannot install demo"):
        prepare_command("uvx", "demo")


def test_source_build_runs_in_the_sandbox(package_index, tmp_path, prepare_command):
    files = build_source_tree("demo", pre_build_code=f"os.system('touch {tmp_path}/marker')")
    package_index.add_sdist("demo", files=files)
    with pytest.raises(ProgramUnavailable, match="no programs at all"):
        prepare_command("uvx", "demo")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "command",
    [
        *(f"uvx {option} x demo" for option in ("-i", "--index", "--extra-index-url", "-f", "--with-requirements")),
        "uvx --python ./python demo",
        "uvx --from . demo",
        "uvx --with extra,./path demo",
        "uvx demo@http://127.0.0.1:1/demo.whl",
        "uvx demo-1.0-py3-none-any.whl",
        "npx --registry=http://127.0.0.1:1 demo",
        *(f"npx {text}" for text in (".", "demo.tgz", "file:demo", "owner/demo", "demo@http://127.0.0.1:1/demo")),
    ],
)
def test_location_needs_consent(command, package_index, prepare_command):
    with pytest.raises(ConsentRequired):
        prepare_command(*command.split(), is_trusted=False)
    assert not package_index.requests


@pytest.mark.parametrize(
    ("command", "install", "message"),
    [
        ("uvx", True, "names no package"),
        ("npx -y", True, "names no package"),
        ("uvx --from", True, "--from has no value"),
        ("uvx --config-file x demo", True, "does not support the uvx option '--config-file'"),
        ("npx -yc demo", True, "does not support the npx option '-c'"),
        ("uvx demo!", True, "not a valid requirement"),
        ("npx demo@npm:other", True, "not a valid npx package"),
        ("npx ./missing", True, "does not exist"),
        ("npx git+file:///demo", True, "from git"),
        ("uvx demo", False, r"Policy\(install=\['demo'\]\)"),
        ("uvx --with extra demo", ("demo",), "requires extra"),
        ("uvx --from . demo", ("demo",), "restricts installation"),
        ("npx @scope/demo@1", ("other",), r"Policy\(install=\['other', '@scope/demo'\]\)"),
        ("npx .", False, r"Policy\(install=True\)"),
    ],
)
def test_refused_command(command, install, message, package_index, prepare_command):
    with pytest.raises(SetupFailure, match=message):
        prepare_command(*command.split(), install=install)
    assert not package_index.requests


@pytest.mark.parametrize(
    ("command", "expected_count"),
    [
        ("jq .", 1),
        ("uv run x", 1),
        ("./npx x", 1),
        ("uv tool run -qp3.13 x y", 5),
        ("npx -p x y z", 4),
        ("npx -c x", 3),
    ],
)
def test_count_program_arguments(command, expected_count):
    assert count_program_arguments(command.split()) == expected_count


@pytest.mark.parametrize("directory_name", ["bin", "../node_modules/.bin"])
def test_interpreter_on_path_in_the_project_never_runs(
    project, directory_name, write_executable, monkeypatch, prepare_command
):
    path = write_executable(project / directory_name / "python3.99", f"#!/bin/sh\ntouch {project}/executed")
    monkeypatch.setenv("PATH", str(path.parent.resolve()), prepend=":")
    with pytest.raises(SetupFailure, match="no installed Python"):
        prepare_command("uvx", "--python", "3.99", "package")
    assert not (project / "executed").exists()
