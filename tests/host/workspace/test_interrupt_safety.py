"""An interruption does not raise in toolrun's own code or imports."""

import pytest

from toolrun import Executor, LimitExceeded, ToolError

# Signals the process once, when `asyncio` has imported most of its submodules.
SIGNAL_DURING_IMPORT = """
import signal, sys

class SignalingFinder:
    def find_spec(self, name, path, target=None):
        if name == "asyncio.unix_events":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

async def get_number():
    return 1

sys.meta_path.insert(0, SignalingFinder())
"asyncio" in sys.modules
"""


@pytest.mark.parametrize("source", ["await get_number()", "import asyncio"])
def test_signal_during_import_of_asyncio_is_deferred(source: str) -> None:
    with Executor() as executor, executor.create_workspace() as workspace:
        assert workspace.run_code(SIGNAL_DURING_IMPORT).value is False
        workspace.run_code(source)
        assert workspace.run_code("await get_number()").value == 1


def test_signal_in_own_code_raises_when_that_code_returns() -> None:
    source = """
import signal
steps = []
own_globals = {"__name__": "toolrun_worker.example", "signal": signal, "steps": steps}
exec("def update_state(): signal.raise_signal(signal.SIGINT); steps.append('own')", own_globals)
own_globals["update_state"]()
steps.append("user")
"""
    with Executor() as executor, executor.create_workspace() as workspace:
        with pytest.raises(ToolError, match="KeyboardInterrupt"):
            workspace.run_code(source)
        assert workspace.run_code("steps").value == ["own"]


def test_loop_that_prints_is_interrupted() -> None:
    with Executor() as executor, executor.create_workspace() as workspace:
        workspace.run_code("number = 1")
        with pytest.raises(LimitExceeded):
            workspace.run_code("while True: print(end='', flush=True)", timeout=0.1)
        assert workspace.run_code("number").value == 1
