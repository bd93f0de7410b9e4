"""Sandboxed builds of sdists, git repositories and local directories."""

import os
import shutil
import subprocess

import pytest

from support.package_index import build_source_tree
from support.package_samples import write_files
from toolrun_runtimes.launch import SetupFailure

# A template for build code. It stores the value of an expression, or the name of its exception, in the built module.
RECORD_RESULT_CODE = """try: result = {}
    except Exception as error: result = type(error).__name__
    module = f"RESULT = {{result!r}}"
"""


@pytest.fixture
def canary(tmp_path):
    (tmp_path / "canary.md").write_text("hunter2")
    return tmp_path / "canary.md"


@pytest.fixture
def default_index_enabled(package_index, monkeypatch):
    """Keep the real default index in addition to the local one, for build backends such as setuptools."""
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_INDEX", package_index.url)


def create_git_repository(directory):
    """Commit the files in `directory` to a new repository with the tag `v1`, and return its URL."""
    git_command = ["git", "-C", directory, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add"], ["tag", "v1"]):
        subprocess.run([*git_command, *arguments], check=True)
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("has_static_metadata", [False, True])
def test_sdist_only_dependencies_and_build_requirements_are_built(
    package_index, prepare_venv, evaluate_in_venv, has_static_metadata
):
    package_index.add_wheel("sample", requires=["middle"])
    package_index.add_sdist(
        "middle",
        requires=["leaf"],
        build_requires=["builder"],
        pre_build_code="import builder",
        has_static_metadata=has_static_metadata,
    )
    package_index.add_sdist("builder", has_static_metadata=has_static_metadata)
    package_index.add_wheel("leaf")
    environment = prepare_venv("sample")
    assert evaluate_in_venv(environment, "middle, leaf", "middle.VERSION, leaf.VERSION") == "1.0 1.0"
    assert "builder.py" not in os.listdir(environment.site_packages[0])


def test_newest_release_is_built_if_its_only_wheel_is_incompatible(package_index, prepare_venv, evaluate_in_venv):
    package_index.add_wheel("sample", "1.0")
    package_index.add_wheel("sample", "2.0", tag="py3-none-win_amd64")
    package_index.add_sdist("sample", "2.0", has_static_metadata=True)
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "2.0"


def test_built_wheel_is_shared_between_venvs(package_index, prepare_venv, evaluate_in_venv):
    package_index.add_sdist("sample", pre_build_code=RECORD_RESULT_CODE.format("os.urandom(8)"))
    package_index.add_wheel("leaf")
    assert (
        len({evaluate_in_venv(prepare_venv(text), "sample", "sample.RESULT") for text in ("sample", "sample\nleaf")})
        == 1
    )


@pytest.mark.parametrize("has_static_metadata", [False, True])
def test_build_cannot_access_host_files_env_network_or_cache(
    package_index, empty_cache, prepare_venv, evaluate_in_venv, canary, monkeypatch, has_static_metadata
):
    monkeypatch.setenv("UV_INDEX_PRIVATE_PASSWORD", "hunter2")
    probe_expressions = {
        "read": f"open({str(canary)!r}).read()",
        "write": f"open({str(canary)!r}, 'a').write('changed')",
        "variable": "os.environ['UV_INDEX_PRIVATE_PASSWORD']",
        "network": f"__import__('urllib.request').request.urlopen('{package_index.url}/?reached').status",
        "downloads": f"os.listdir({str(empty_cache / 'downloads')!r})",
        "build_venv": "open(__import__('sys').prefix + '/pyvenv.cfg', 'a').write('#')",
        "settings": "open('../../uv.toml').read()",
    }
    body = "result = {}\n" + "".join(
        f"    try: result[{name!r}] = {expression}\n    except (OSError, KeyError): pass\n"
        for name, expression in {**probe_expressions, "build_source": "len(open('backend.py').read(1))"}.items()
    )
    package_index.add_sdist(
        "sample", pre_build_code=body + "    module = f'RESULT = {result!r}'", has_static_metadata=has_static_metadata
    )
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.RESULT") == "{'build_source': 1}"
    assert canary.read_text() == "hunter2"
    assert "/?reached" not in package_index.requests


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_setup_py_compiles_c_extension_and_cannot_read_canary(
    default_index_enabled, package_index, prepare_venv, evaluate_in_venv, canary
):
    setup_py = f"""
import os, setuptools
macros = [("RESULT", str(int(os.system("cat {canary}") == 0)))]
extension = setuptools.Extension("native", ["native.c"], define_macros=macros)
setuptools.setup(name="native", version="1.0", ext_modules=[extension])
"""
    source = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "RESULT", RESULT);
    return module;
}
"""
    package_index.add_sdist("native", files={"setup.py": setup_py, "native.c": source})
    assert evaluate_in_venv(prepare_venv("native"), "native", "native.RESULT") == "0"


def test_uv_build_project_cannot_include_canary(default_index_enabled, package_index, prepare_venv, canary):
    pyproject = (
        f"[project]\nname = 'sample'\nversion = '1.0'\nreadme = '{canary}'\n"
        "[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'\n"
    )
    package_index.add_sdist("sample", files={"pyproject.toml": pyproject, "src/sample/__init__.py": ""})
    with pytest.raises(SetupFailure, match=r"(?s)Cannot build sample.*canary.md"):
        prepare_venv("sample")


def test_real_sdist_only_package_is_installed(prepare_venv, evaluate_in_venv):
    assert evaluate_in_venv(prepare_venv("docopt==0.6.2"), "docopt", "docopt.__version__") == "0.6.2"


@pytest.mark.parametrize(
    ("source_options", "message"),
    [
        (
            {"pre_build_code": "name = 'other'; path = path.replace('sample-', 'other-')"},
            "different package or version: other 1.0",
        ),
        (
            {"pre_build_code": "version = '2'; path = path.replace('sample-1.0', 'sample-2')"},
            "different package or version: sample 2",
        ),
        ({"post_build_code": "os.remove(path); os.symlink('CANARY', path)"}, "regular file"),
        ({"post_build_code": "os.remove(path); os.mkfifo(path)"}, "regular file"),
        ({"post_build_code": "open(wheel_directory + '/b-1-py3-none-any.whl', 'w')"}, "exactly one wheel"),
        ({"post_build_code": "open(path, 'w').write('invalid')"}, "not a valid wheel"),
        ({"pre_build_code": "raise SystemExit('build\\x1b[2J failed')"}, r"(?s)status 1.*build \[2J failed"),
        ({"requires": ["leaf @ file:///leaf"]}, "sample requires leaf from a URL"),
        ({"build_requires": ["leaf @ file:///leaf"]}, "build requires a URL"),
        ({"build_requires": ["sample"]}, "circular build dependency"),
    ],
)
def test_invalid_build_is_rejected_and_leaves_no_venv(
    package_index, empty_cache, prepare_venv, canary, source_options, message
):
    files = build_source_tree("sample", **source_options)
    package_index.add_sdist("sample", files={name: text.replace("CANARY", str(canary)) for name, text in files.items()})
    with pytest.raises(SetupFailure, match=message):
        prepare_venv("sample")
    assert not list(empty_cache.rglob("sample.py")) and not list(empty_cache.rglob("work"))


def test_hanging_build_times_out(package_index, prepare_venv):
    package_index.add_sdist("sample", pre_build_code="__import__('time').sleep(100)")
    with pytest.raises(SetupFailure, match="setup_timeout"):
        prepare_venv("sample", timeout_seconds=2)


@pytest.mark.parametrize("requirement_template", ["{url}#subdirectory=lib", "sample @ {url}@v1#subdirectory=lib"])
def test_user_git_url_is_built_in_sandbox(
    package_index, prepare_venv, evaluate_in_venv, tmp_path, canary, requirement_template
):
    package_index.add_wheel("sample", "1.0")
    files = build_source_tree(
        "sample",
        pre_build_code=RECORD_RESULT_CODE.format("open('link').read()"),
        has_static_metadata=requirement_template.startswith("sample"),
    )
    (write_files(tmp_path / "repository/lib", files) / "link").symlink_to(canary)
    environment = prepare_venv(
        "sample>=1", requirements=(requirement_template.format(url=create_git_repository(tmp_path / "repository")),)
    )
    assert evaluate_in_venv(environment, "sample", "sample.RESULT") in ("FileNotFoundError", "PermissionError")


def test_local_directory_is_built_without_secrets_and_rebuilt_on_change(
    package_index, prepare_venv, evaluate_in_venv, project
):
    package_index.add_wheel("leaf")
    files = build_source_tree(
        "sample",
        requires=["leaf; extra == 'optional'"],
        pre_build_code=RECORD_RESULT_CODE.format("sorted(os.listdir())"),
    )
    directory = write_files(project / "my lib", files | {".env": "KEY=hunter2"})
    os.mkfifo(directory / "pipe")
    environment = prepare_venv(requirements=("./my lib[optional]",))
    assert (
        evaluate_in_venv(environment, "sample, leaf", "sample.RESULT")
        == "['__pycache__', 'backend.py', 'pyproject.toml']"
    )
    assert sorted(os.listdir(directory)) == [".env", "backend.py", "pipe", "pyproject.toml"]
    assert prepare_venv(requirements=("./my lib[optional]",)) == environment
    write_files(directory, build_source_tree("sample", "2.0"))
    assert evaluate_in_venv(prepare_venv(requirements=("./my lib[optional]",)), "sample", "sample.VERSION") == "2.0"


def test_sdists_and_wheels_are_installed_by_path_and_url(package_index, prepare_venv, evaluate_in_venv):
    locations = (
        str(package_index.add_sdist("a")),
        f"{package_index.url}/b/{package_index.add_sdist('b').name}",
        str(package_index.add_wheel("c")),
    )
    assert (
        evaluate_in_venv(prepare_venv(requirements=locations), "a, b, c", "a.VERSION, b.VERSION, c.VERSION")
        == "1.0 1.0 1.0"
    )


def test_url_dependency_is_installed_only_if_user_specifies_it(package_index, prepare_venv, evaluate_in_venv, project):
    write_files(
        project / "sample", build_source_tree("sample", requires=[f"leaf @ {package_index.url}/unapproved.zip"])
    )
    write_files(project / "leaf", build_source_tree("leaf", "3.0"))
    with pytest.raises(SetupFailure, match="sample requires leaf from a URL"):
        prepare_venv(requirements=("./sample",))
    assert evaluate_in_venv(prepare_venv(requirements=("./sample", "./leaf")), "leaf", "leaf.VERSION") == "3.0"
    assert "/unapproved.zip" not in package_index.requests


def test_wheel_cannot_depend_on_local_directory(package_index, prepare_venv, project):
    private_directory = write_files(project / "private", build_source_tree("private", has_static_metadata=True))
    wheel = package_index.add_wheel("sample", requires=[f"private @ {private_directory.as_uri()}"])
    for options in ({"text": "sample"}, {"requirements": (f"{package_index.url}/sample/{wheel.name}",)}):
        with pytest.raises(SetupFailure, match="URL"):
            prepare_venv(**options)


@pytest.mark.parametrize(("path", "message"), [("./missing", "does not exist"), (".", "no pyproject.toml")])
def test_path_without_project_is_rejected(package_index, prepare_venv, path, message):
    with pytest.raises(SetupFailure, match=message):
        prepare_venv(requirements=(path,))
