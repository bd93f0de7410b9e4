"""pydantic-ai's conformance suite, and an agent with a scripted model. `test_backends.py` runs pytest on this file."""

import asyncio

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceOutputLimitError, WorkspaceTimeoutError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from toolrun import Executor, Policy
from toolrun.backends.pydantic_ai import ToolrunWorkspaceBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def executor():
    with Executor() as executor:
        yield executor


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls):
        with ToolrunWorkspaceBackend() as backend:
            yield backend

    @pytest.fixture
    def fresh_backend(self, executor):
        return lambda: ToolrunWorkspaceBackend(executor=executor)

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: ToolrunWorkspaceBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: asyncio.to_thread(backend.close)


def test_agent_runs_commands_and_reads_files(executor):
    def respond(messages, agent_info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("run_shell", {"command": "(cat input; echo $API_KEY) > output"})])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    agent = Agent(FunctionModel(respond))

    @agent.tool
    async def run_shell(context: RunContext, command: str) -> str:
        await context.workspace.run(command, shell=True)
        assert await context.workspace.read_text("input") == "text "
        return (await context.workspace.run(["cat", "output"])).stdout

    policy = Policy(env={"API_KEY": "canary-0123456789"})
    with ToolrunWorkspaceBackend(executor=executor, files={"input": "text "}, policy=policy) as backend:
        assert agent.run_sync("Copy the file.", workspace=backend).output == "text [redacted]\n"


@pytest.mark.anyio
async def test_env_can_replace_path(executor):
    async with ToolrunWorkspaceBackend(executor=executor) as backend:
        assert (await backend.run(["/usr/bin/printenv", "PATH"], env={"PATH": "/missing"})).stdout == "/missing\n"


@pytest.mark.anyio
async def test_limits_raise_errors_of_framework(executor):
    async with ToolrunWorkspaceBackend(executor=executor, policy=Policy(timeout=0.1, output=1000)) as backend:
        with pytest.raises(WorkspaceTimeoutError):
            await backend.run(["sleep", "60"])
        with pytest.raises(WorkspaceOutputLimitError):
            await backend.run(["head", "-c", "2000", "/dev/zero"], timeout=60)
