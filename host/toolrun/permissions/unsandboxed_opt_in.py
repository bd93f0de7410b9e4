"""A tool that was discovered implicitly in the working directory needs an opt-in to run without the sandbox."""

import os

from toolrun.errors import InvalidPolicy
from toolrun_runtimes.base import ToolDefinition

_OPT_IN_VARIABLES = ("TOOLRUN_ALLOW_LOCAL_TOOLS", "PRAISONAI_ALLOW_LOCAL_TOOLS")


def require_unsandboxed_opt_in(definition: ToolDefinition) -> None:
    """Raise `InvalidPolicy` if `definition` needs the opt-in and no opt-in environment variable is `true`."""
    if definition.is_from_cwd and not any(os.environ.get(name, "").lower() == "true" for name in _OPT_IN_VARIABLES):
        raise InvalidPolicy(
            f"Refusing to run `{definition.name}` without the sandbox: it was discovered implicitly in the working "
            "directory. If you trust it, pass its path with `--tools` or `Executor(tools=...)`, "
            f"or set {_OPT_IN_VARIABLES[0]}=true or {_OPT_IN_VARIABLES[1]}=true.",
            tool=definition.name,
        )
