"""The suggestion that is added when a tool imports a missing module during a call."""

import pytest

from support.package_samples import build_python_package, write_files
from toolrun import Executor, ToolError


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize("result_keyword", ["return", "yield"])
def test_missing_module_during_call_suggests_declaring_dependency(write_file, keyword, result_keyword):
    write_file("tools.py", f"{keyword} import_missing():\n    import absent_module\n    {result_keyword} 1\n")
    with (
        Executor() as executor,
        pytest.raises(ToolError, match=r"'absent_module'\. Declare") as error,
    ):
        executor.run("import_missing")
    assert error.value.type == "ModuleNotFoundError"
    assert "missing_modules" not in error.value.traceback


def test_suggestion_for_package_names_its_requirements_file(project):
    source = """
        class AgentSpaceV1Tool:
            def __init__(self, *record): ...
            def execute(self, input_data): import absent_module
    """
    package = write_files(project / "import_missing", build_python_package("import_missing", source))
    with Executor(package) as executor, pytest.raises(ToolError, match=r"code/requirements\.txt"):
        executor.run("import_missing")


def test_tool_that_catches_import_error_sees_original_message(write_file):
    write_file(
        "tools.py",
        "def import_missing():\n try: import absent_module\n except ImportError as error: return str(error)\n",
    )
    with Executor() as executor:
        assert executor.run("import_missing") == "No module named 'absent_module'"
