"""The templates of `toolrun new`. A generated package runs without changes."""

import json
from pathlib import Path

from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import layout
from toolrun_runtimes.packages.spec_file import PackageRecord, validate_record

_PYTHON_TEMPLATE = '''\
class AgentSpaceV1Tool:
    """One instance handles all calls. Declare its dependencies in requirements.txt."""

    def __init__(self, tool_id, tool_data):
        self.greeting = tool_data["tool_parameters"]["greeting"]

    def execute(self, input_data):
        return {"message": f"{self.greeting}, {input_data.get('name', 'world')}!"}

    def execute_command(self, command_name, data):
        if command_name != "set_greeting":
            raise ValueError(f"unknown command {command_name!r}")
        self.greeting = data["greeting"]
        return {"greeting": self.greeting}
'''

_SHELL_TEMPLATE = """\
#!/bin/sh
# Replace this file with any Linux executable or script.
# $1 is JSON with "tool_id", "tool_data", "mode" and "input". Write the result, as JSON, to the file $2.
printf '{"request": %s}' "$1" > "$2"
"""


def create_package(package_directory: Path, is_binary: bool) -> None:
    """Create a package in the new directory `package_directory`, whose name becomes the tool's name."""
    validate_record({}, f"a package named {package_directory.name!r}", package_directory.name)
    name_schema = {"type": "string", "description": "The name of the person to greet."}
    record: PackageRecord = {
        "tool_id": package_directory.name,
        "tool_search_description": "Return the request." if is_binary else "Greet someone by name.",
        "tool_tags": [],
        "tool_runtime_type": "binary" if is_binary else "python",
        "tool_parameters": {"greeting": "Hello"},
        "tool_api_spec": {
            "entrypoints": {"execute": {"input": {"type": "object", "properties": {"name": name_schema}}}}
        },
    }
    try:
        package_directory.mkdir(parents=True)
    except FileExistsError:
        raise SetupFailure(f"{package_directory} already exists. Choose another name.") from None
    code_directory = package_directory / "code"
    code_directory.mkdir()
    (package_directory / layout.SPEC_FILE_NAME).write_text(json.dumps(record, indent=2) + "\n")
    (package_directory / layout.MANUAL_FILE_NAME).write_text(
        f"# {package_directory.name}\n\n{record['tool_search_description']}\n", "utf-8"
    )
    if is_binary:
        (code_directory / "run").touch(0o777)
        (code_directory / "run").write_text(_SHELL_TEMPLATE)
    else:
        (code_directory / layout.FUNCTION_FILE_NAME).write_text(_PYTHON_TEMPLATE)
        (code_directory / "requirements.txt").write_text("# One requirement per line, such as: httpx>=0.28\n")
