"""Runs a real `CodeAgent` whose model replies with fixed code. `test_backends.py` runs this file as a script."""

import datetime
import os
import threading

from PIL import Image
from smolagents import ChatMessage, CodeAgent, Model, tool
from smolagents.local_python_executor import PythonExecutor

from toolrun import Policy
from toolrun.backends.smolagents import ToolrunExecutor

CREDENTIAL = "value-of-the-api-key"
host_lock = threading.Lock()


class ScriptedModel(Model):
    def __init__(self, *steps):
        super().__init__(model_id="scripted")
        self._steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"Thought: continue.\n<code>\n{next(self._steps)}\n</code>")


@tool
def get_host_pid(offset: int = 0) -> int:
    """Return the PID of the process that runs the tool.

    Args:
        offset: A number to add.
    """
    return os.getpid() + offset


@tool
def is_host_lock(value: object) -> bool:
    """Return whether a value is the lock of the host.

    Args:
        value: Any value.
    """
    return value is host_lock


def create_agent(executor, *steps, **options):
    tools = [get_host_pid, is_host_lock]
    return CodeAgent(tools, ScriptedModel(*steps), executor=executor, verbosity_level=-1, **options)


helper = create_agent(ToolrunExecutor(), "final_answer('from the helper')", name="helper", description="Helps.")
executor = ToolrunExecutor(files={"data.txt": b"7"}, policy=Policy(env={"API_KEY": CREDENTIAL}))
assert isinstance(executor, PythonExecutor)
agent = create_agent(
    executor,
    "import os\nnumber = int(open('data.txt').read())\nprint(os.environ['API_KEY'], day.year)\nsqrt(number + 2)",
    "print('before the error')\nget_host_pid('x')",
    f"open({__file__!r})",
    "values = [number, get_host_pid(1) - get_host_pid(offset=0), get_host_pid() != os.getpid(), is_host_lock(lock)]\n"
    "try:\n    final_answer([*values, 'from the helper' in helper(task='Help.')])\nexcept Exception:\n    pass\n"
    "print('after the answer')",
    "final_answer(image)",
    "os._exit(1)",
    "final_answer([day.year, get_host_pid()])",
    managed_agents=[helper],
)
with agent, helper:
    answer = agent.run("Compute.", additional_args={"day": datetime.date(2020, 1, 2), "lock": host_lock})
    assert answer == [7, 1, True, True, True], (answer, agent.memory.steps)
    first_step, invalid_step, denied_step, last_step = agent.memory.steps[1:]
    assert "[redacted] 2020" in first_step.observations and first_step.observations.endswith("3.0")
    assert "before the error" in invalid_step.observations and "offset" in str(invalid_step.error)
    assert denied_step.error and "after the answer" not in last_step.observations
    # The sandbox has no Pillow, so the code can only pass the image on.
    assert agent.run("Return it.", additional_args={"image": Image.new("RGB", (3, 2))}).to_raw().size == (3, 2)
    assert agent.run("Restart.") == [2020, os.getpid()]
