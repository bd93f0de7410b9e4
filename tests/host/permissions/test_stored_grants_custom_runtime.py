"""A runtime that the host does not import gets requests and stored grants through the base classes alone."""

import pytest

from toolrun import Executor, ToolError, ToolResolver
from toolrun.discovery.sources import StaticSource
from toolrun.permissions.approval import GrantStatus
from toolrun_runtimes.base import ToolDefinition, ToolGroup
from toolrun_runtimes.host_functions.host_environment import build_host_launch_spec
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.protocol.load_specs import ToolLocator


class FileSizeTool(ToolDefinition, ToolGroup):
    name = key = location = "file_size"
    description = "Returns the size of a file."
    source = "external"
    tool_names = (name,)
    state_descriptions = ()

    def __init__(self, requested_path):
        self.requested_path = requested_path
        self.version = "1"

    def get_group(self, group_by_file):
        return self

    def build_launch_spec(self, options):
        return build_host_launch_spec({self.name: ToolLocator("genericpath", "getsize")}, ())

    def compute_content_hash(self):
        return self.version

    def get_requested_permissions(self):
        return {"read": [self.requested_path]}


def call_in_new_worker(tool):
    with Executor(resolver=ToolResolver(sources=[StaticSource("custom", [tool])])) as executor:
        return executor.run(tool.name, {"filename": tool.requested_path})


def test_stored_grant_applies_to_custom_runtime_until_its_hash_changes(tmp_path):
    data_path = tmp_path / "data.txt"
    data_path.write_text("12345")
    tool = FileSizeTool(str(data_path))
    with pytest.raises(ToolError):
        call_in_new_worker(tool)

    grant_status = GrantStatus(tool)
    grant_status.approve_permissions(grant_status.pending)
    assert call_in_new_worker(tool) == 5

    tool.version = "2"
    with pytest.raises(ToolError):
        call_in_new_worker(tool)


def test_export_code_raises_unless_runtime_implements_it():
    with pytest.raises(SetupFailure, match="cannot be sent to a cluster"):
        FileSizeTool("unused").export_code()
