"""What the back ends share."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

from toolrun.adapters.model_calls import find_executor_credentials
from toolrun.executor import Executor
from toolrun.permissions.credentials import find_policy_credentials
from toolrun.permissions.redaction import Redactor
from toolrun.workspace.workspace import Workspace


@cache
def read_script(name: str) -> str:
    """Return the source of `scripts/<name>.py`."""
    return (Path(__file__).parent / "scripts" / f"{name}.py").read_text()


def create_redactor(workspace: Workspace) -> Redactor:
    """Return the redactor for what a model receives from `workspace`."""
    return Redactor(find_policy_credentials(workspace.policy) | find_executor_credentials(workspace.executor))


def check_workspace_options(options: dict[str, Any]) -> None:
    """Raise `TypeError` for a name that `create_workspace` does not accept, before an agent depends on it."""
    inspect.signature(Executor.create_workspace).bind(None, **options)
