"""Run an AI agent's tools in sandboxed worker processes, without importing them."""

from importlib import import_module

# Each name is imported on first use, so that a CLI command imports only the modules that it needs.
# Type checkers read the same names from `__init__.pyi`.
_EXPORTS_BY_MODULE = {
    "discovery.entry_points": "ToolSourceRegistry",
    "discovery.sources": "ToolSource",
    "errors": "CallRefused InvalidArguments InvalidPolicy LimitExceeded SandboxUnavailable SetupError ToolError "
    "ToolNotFound ToolrunError WorkerCrashed",
    "execution.audit_log": "AuditLog",
    "executor": "Executor",
    "integrations.servicegrid.agent_tools": "AgentTools ChoiceError OpenAIToolCaller",
    "integrations.servicegrid.executors": "BinaryToolExecutor LocalToolExecutor ToolsExecutionManager",
    "integrations.servicegrid.stores": "AgentAllowedTool AgentAllowedToolAction AgentAllowedToolActionStore "
    "AgentAllowedToolStore",
    "permissions.policy_file": "load_policies",
    "policy": "Policy",
    "registry.client": "ToolsRegistrySDK",
    "resolver.default_resolver": "list_available reset_default_resolver resolve_many resolve_tool",
    "resolver.tool_registry": "Tool ToolRegistry infer_parameters_from_function",
    "resolver.tool_resolver": "ToolResolver",
    "resolver.toolsets": "register_toolset",
    "results": "CallRecord CommandResult Denial Result ToolInfo ToolSpec ToolStats",
    "secret": "Secret",
    "workspace.workspace": "Workspace",
}
_MODULE_BY_EXPORT = {name: module for module, names in _EXPORTS_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'toolrun' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"toolrun.{_MODULE_BY_EXPORT[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
