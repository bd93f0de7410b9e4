"""LangChain's conformance suite, and an agent with a scripted model. `test_backends.py` runs pytest on this file."""

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from toolrun import Policy
from toolrun.backends.deepagents import ToolrunSandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with ToolrunSandbox() as sandbox:
            yield sandbox


async def test_search_without_path_covers_working_directory(tmp_path):
    (tmp_path / "module.py").write_text("needle")
    with ToolrunSandbox(directory=tmp_path) as sandbox:
        for result in (
            sandbox.glob("**/*.py"),
            sandbox.glob(f"{tmp_path}/*.py", "/"),
            await sandbox.aglob("*.py"),
            sandbox.grep("needle"),
            await sandbox.agrep("needle", "/"),
        ):
            assert [match["path"] for match in result.matches] == [f"{tmp_path}/module.py"]
        assert sandbox.execute("printf 1; printf 2 >&2").output == "1\n2"


def test_agent_edits_and_runs_script(tmp_path):
    calls = [
        ("write_file", {"file_path": f"{tmp_path}/script.py", "content": "print('old')"}),
        ("edit_file", {"file_path": f"{tmp_path}/script.py", "old_string": "old", "new_string": "new" * 30_000}),
        ("execute", {"command": "python script.py | wc -c; echo $API_KEY"}),
        ("execute", {"command": "sleep 60", "timeout": 1}),
        ("execute", {"command": "seq 100000"}),
        ("read_file", {"file_path": "/large_tool_results/call4", "offset": 54320, "limit": 1}),
    ]
    messages = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call{index}"}])
        for index, (name, args) in enumerate(calls)
    ]
    with ToolrunSandbox(directory=tmp_path, policy=Policy(env={"API_KEY": "canary-0123456789"})) as sandbox:
        agent = create_deep_agent(ScriptedModel(messages=iter([*messages, AIMessage("Done.")])), backend=sandbox)
        state = agent.invoke({"messages": "Run the script."})
    results = [message.text for message in state["messages"] if isinstance(message, ToolMessage)]
    assert results[2].startswith("90001\n[redacted]\n")
    assert "timeout limit" in results[3] and "124" in results[3]
    assert "/large_tool_results/call4" in results[4] and "54321" in results[5]
