"""The requirements that may be installed, and the source files that a build may read."""

import pytest

from support.package_samples import write_files
from toolrun_runtimes.environments.install_policy import iter_source_paths
from toolrun_runtimes.launch import SetupFailure


def test_source_paths_include_package_data_and_exclude_secrets(tmp_path):
    names = ["pkg/defaults.env", ".env.example", "prod.env", ".netrc", ".ssh/id", "pkg/.env"]
    tree = write_files(tmp_path / "tree", dict.fromkeys(names, ""))
    assert {str(path.relative_to(tree)) for path in iter_source_paths(tree)} == {"pkg", *names[:2]}


@pytest.mark.parametrize(
    "line", ["sample @ {url}/sample/sample-1.0-py3-none-any.whl", "{url}/a.zip", "-e ./src", "a.whl"]
)
def test_tool_cannot_require_url_or_path(package_index, prepare_venv, line):
    with pytest.raises(SetupFailure, match=r"line 1 requires .*a URL or a path.*--with"):
        prepare_venv(line.format(url=package_index.url))
    assert not package_index.requests


def test_user_can_allow_url_that_tool_requires(package_index, prepare_venv, evaluate_in_venv):
    line = f"sample @ {package_index.url}/sample/{package_index.add_wheel('sample').name}"
    assert evaluate_in_venv(prepare_venv(line, requirements=(line,)), "sample", "sample.VERSION") == "1.0"


def test_install_policy_applies_even_if_venv_is_cached(package_index, prepare_venv):
    package_index.add_wheel("sample_one")
    package_index.add_wheel("leaf")
    environment = prepare_venv("sample-one\nleaf", install=("Sample_One", "leaf"))
    with pytest.raises(SetupFailure, match=r"line 2 requires leaf.*install=\['sample-one', 'leaf'\]"):
        prepare_venv("sample-one\nleaf", install=("sample-one",))
    with pytest.raises(SetupFailure, match="line 1 requires sample-one"):
        prepare_venv("sample-one\nleaf", install=False)
    assert prepare_venv(requirements=("leaf", "sample-one"), install=False) == environment
