"""`Executor.prepare_tools`: builds environments in advance, without loading or calling a tool."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from toolrun.errors import SetupError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.bytecode import compile_venv
from toolrun.execution.interfaces import ToolHandle
from toolrun.execution.launcher import ExecutorSettings, LaunchOwner, build_setup_error, build_setup_options
from toolrun.execution.pool_manager import PoolManager
from toolrun.execution.router import ToolRouter
from toolrun.policy import Policy
from toolrun_runtimes.base import ToolGroup
from toolrun_runtimes.environments.preparation import find_msgspec_venv
from toolrun_runtimes.launch import SetupFailure

if TYPE_CHECKING:
    from toolrun.resolver.tool_resolver import ToolResolver


def prepare_tools(
    router: ToolRouter, sources: ToolResolver, names: Iterable[str] | None, prepare_handle: Callable[[ToolHandle], None]
) -> None:
    """Call `prepare_handle` once for each pool of `names`, or else of `sources` and `run_code`.

    Raises:
        SetupError: Some tools could not be prepared. It reports each failure, and the other tools are prepared.
    """
    errors: list[SetupError] = []
    seen_pools = set()
    selected_names: Iterable[str | None] = [names] if isinstance(names, str) else names or ()
    if names is None:
        # None stands for `run_code`.
        server_names = sources.mcp_source.list_server_patterns() if sources.mcp_source else ()
        selected_names = [*server_names, *(tool.name for tool in sources.list_definitions()), None]
        errors += map(SetupError, sources.list_read_errors())
    for name in selected_names:
        try:
            handle = router.inline_code_handle if name is None else router.resolve_handle(name)
            if handle.pool not in seen_pools:
                seen_pools.add(handle.pool)
                prepare_handle(handle)
        except SetupError as error:
            errors.append(error)
    # The tools of one project usually fail for the same reason.
    errors_by_reason = {str(error).replace(f"`{error.tool}`", ""): error for error in reversed(errors)}
    if errors:
        raise SetupError("\n".join(map(str, reversed(errors_by_reason.values()))), tool=errors[0].tool)


def build_local_environment(router: ToolRouter, binding: ToolBinding) -> None:
    """Call `build_environment` for `binding`, with the settings and the local backend of `router`."""
    owner = cast(PoolManager, router.backend)
    build_environment(router.settings, binding.tool_group, binding.policy, binding.name, owner)


def build_environment(
    settings: ExecutorSettings, tool_group: ToolGroup, policy: Policy, tool_name: str, owner: LaunchOwner
) -> None:
    """Install every requirement of `tool_group` on this machine, and compile its venvs. Raise `SetupError` if not."""
    options = replace(build_setup_options(settings, policy, None, tool_name, owner), is_strict=True)
    try:
        launch_spec = tool_group.build_launch_spec(options)
        interpreter = launch_spec.interpreter
        for venv in filter(None, (launch_spec.venv, find_msgspec_venv(interpreter))):
            if not compile_venv(interpreter, venv, policy, owner):
                raise SetupFailure(
                    f"the compilation of {venv.prefix} did not finish. Increase Policy(setup_timeout=...) or its "
                    "memory limit, and check the free disk space."
                )
    except (SetupFailure, OSError) as error:
        raise build_setup_error(tool_name, error) from None
