"""ServiceGrid's execution classes. Each tool instance has its own `Executor`, which can resolve only that tool."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, override

from toolrun.discovery.sources import BaseSource
from toolrun.executor import Executor
from toolrun.permissions.credentials import find_package_credentials, find_policy_credentials
from toolrun.policy import Policy
from toolrun.registry.source import RegistrySource
from toolrun.resolver.tool_resolver import ToolResolver
from toolrun_runtimes.file_io import StrPath
from toolrun_runtimes.packages import PackageTool, is_url, load_package_tool
from toolrun_runtimes.packages.spec_file import PackageRecord, apply_parameters, validate_record


class Closeable(ABC):
    """A context manager that calls `close` on exit."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. If this is never called, they stop when the program exits."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class ToolInstance(Closeable):
    """One instance of a package tool, with its own worker and state."""

    def __init__(self, tool_id: str, load_package: Callable[[], PackageTool], policy: Policy | None) -> None:
        self.tool_id = tool_id
        # The resolver has no other source, so `tool_id` can never resolve to a local or built-in tool.
        self._executor = Executor(resolver=ToolResolver(sources=[_SinglePackageSource(load_package)]), policy=policy)

    def init(self, parameters: Mapping[str, Any] | None = None) -> None:
        """Download, install and start the tool. This is optional: otherwise the first call does it.

        Args:
            parameters: Overrides for the tool's `tool_parameters`.

        Raises:
            SetupError: The tool cannot be downloaded, installed or started.
        """
        self._executor.add(self.tool_id, parameters)

    def execute(self, input_data: Mapping[str, Any]) -> Any:
        """Call the tool. `evaluate` is the same method.

        Args:
            input_data: The tool's arguments.

        Returns:
            The tool's return value.

        Raises:
            ToolrunError: The call failed. See `Executor.run` for the subclasses.
        """
        return self._executor.run(self.tool_id, input_data)

    evaluate = execute

    def execute_command(self, command_name: str, data: Any = None) -> Any:
        """Send a management command to the tool.

        Args:
            command_name: The command name.
            data: The command's argument.

        Returns:
            The command's return value.

        Raises:
            ToolrunError: The command failed. See `Executor.command` for the subclasses.
        """
        return self._executor.command(self.tool_id, command_name, data)

    @override
    def close(self) -> None:
        """Stop the tool's workers."""
        self._executor.close()


class _StandaloneToolInstance(ToolInstance):
    """An instance of a package that is loaded from a path or URL instead of a registry."""

    _runtime_type: ClassVar[str]

    def __init__(
        self,
        download_url: StrPath,
        tool_id: str,
        tool_data: Mapping[str, Any] | None = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        location = os.fspath(download_url)
        location = location if is_url(location) else os.path.abspath(location)
        self.tool_data = {**(tool_data or {}), "tool_id": tool_id, "tool_runtime_type": self._runtime_type}

        def load_package() -> PackageTool:
            package = load_package_tool(location, "external")
            record = validate_record(package.record | self.tool_data, "`tool_data`")
            return PackageTool(record, package.source, package.location, package.get_directory)

        super().__init__(tool_id, load_package, policy)


class LocalToolExecutor(_StandaloneToolInstance):
    """Runs one Python package in a sandboxed worker. Leaving a `with` block calls `close`.

    Args:
        download_url: The package's directory, archive path or archive URL.
        tool_id: The ID to give the tool.
        tool_data: Fields that override those of the package's record.
        policy: The tool's permissions and limits.
    """

    _runtime_type = "python"


class BinaryToolExecutor(_StandaloneToolInstance):
    """Runs one binary package in a sandbox. Leaving a `with` block calls `close`.

    Args:
        download_url: The package's directory, archive path or archive URL.
        tool_id: The ID to give the tool.
        tool_data: Fields that override those of the package's record.
        policy: The tool's permissions and limits.
    """

    _runtime_type = "binary"


class ToolsExecutionManager(Closeable):
    """Manages named instances of a registry's tools. Leaving a `with` block calls `close`.

    Args:
        base_url: The URL of the registry.
        policy: The default permissions and limits.
        policies: Policies for individual tools, by tool ID.

    Attributes:
        sdk: The `ToolsRegistrySDK` client of the registry.
        tool_instances: For each instance name, a dict with the keys "executor" (the `ToolInstance`), "package" (its
            definition) and "tool_data" (its record).
    """

    def __init__(
        self, base_url: str, *, policy: Policy | None = None, policies: Mapping[str, Policy] | None = None
    ) -> None:
        self.source = RegistrySource(base_url)
        self.sdk = self.source.client
        self.tool_instances: dict[str, dict[str, Any]] = {}
        self._policy, self._policies = policy, dict(policies or {})
        self._registration_lock = threading.RLock()

    def register(self, instance_name: str, tool_id: str, parameters: Mapping[str, Any] | None = None) -> None:
        """Download, install and start a new instance of a tool.

        Args:
            instance_name: The name to give the instance.
            tool_id: The tool's ID in the registry.
            parameters: Overrides for the tool's `tool_parameters`.

        Raises:
            ValueError: `instance_name` is already registered.
            ToolNotFound: The registry has no such tool.
            SetupError: The tool cannot be downloaded, installed or started.
        """
        with self._registration_lock:
            if instance_name in self.tool_instances:
                raise ValueError(f"the instance {instance_name!r} already exists. Unregister it first.")
            if (package := self.source.fetch_tool(tool_id)) is None:
                raise self.sdk.build_not_found_error(tool_id)
            instance = ToolInstance(tool_id, lambda: package, self._policies.get(tool_id, self._policy))
            instance.init(parameters)
            merged_parameters = {**package.record["tool_parameters"], **(parameters or {})}
            record = package.record | {"tool_parameters": merged_parameters}
            self.tool_instances[instance_name] = {"executor": instance, "package": package, "tool_data": record}

    def get_default_instance(self, tool_id: str, parameters: Mapping[str, Any] | None = None) -> ToolInstance:
        """Get the instance named `instance:<tool_id>`, and register it first if it does not exist.

        Args:
            tool_id: The tool's ID in the registry.
            parameters: Overrides for the tool's `tool_parameters`. Ignored if the instance exists.

        Returns:
            The instance.

        Raises:
            ToolNotFound: The registry has no such tool.
            SetupError: The tool cannot be downloaded, installed or started.
        """
        instance_name = f"instance:{tool_id}"
        if instance_name not in self.tool_instances:
            with self._registration_lock:
                if instance_name not in self.tool_instances:
                    self.register(instance_name, tool_id, parameters)
        instance: ToolInstance = self.tool_instances[instance_name]["executor"]
        return instance

    def execute(self, instance_name: str, input_data: Mapping[str, Any]) -> Any:
        """Call an instance.

        Args:
            instance_name: The name of the instance.
            input_data: The tool's arguments.

        Returns:
            The tool's return value.

        Raises:
            KeyError: `instance_name` is not registered.
            ToolrunError: The call failed. See `Executor.run` for the subclasses.
        """
        return self.tool_instances[instance_name]["executor"].execute(input_data)

    def execute_command(self, instance_name: str, command_name: str, command_data: Any = None) -> Any:
        """Send a management command to an instance.

        Args:
            instance_name: The name of the instance.
            command_name: The command name.
            command_data: The command's argument.

        Returns:
            The command's return value.

        Raises:
            KeyError: `instance_name` is not registered.
            ToolrunError: The command failed. See `Executor.command` for the subclasses.
        """
        return self.tool_instances[instance_name]["executor"].execute_command(command_name, command_data)

    def get_instance_data(self, instance_name: str) -> PackageRecord:
        """Get the registry record of an instance.

        Args:
            instance_name: The name of the instance.

        Returns:
            The record. Its `tool_parameters` include the overrides that were passed to `register`.

        Raises:
            KeyError: `instance_name` is not registered.
        """
        record: PackageRecord = self.tool_instances[instance_name]["tool_data"]
        return record

    def find_credentials(self, tools: Iterable[PackageTool]) -> frozenset[str]:
        """Find the credentials that must not be sent to a model.

        Args:
            tools: The tools that the model can select from.

        Returns:
            The credentials in the policies, and in the records of `tools` and of the instances.
        """
        records = [tool.record for tool in tools]
        for instance in list(self.tool_instances.values()):
            records.append(apply_parameters(instance["package"].record, instance["tool_data"]["tool_parameters"]))
        policies = filter(None, (self._policy, *self._policies.values()))
        return frozenset().union(*map(find_policy_credentials, policies), *map(find_package_credentials, records))

    def unregister(self, instance_name: str) -> None:
        """Remove an instance and stop its workers.

        Args:
            instance_name: The name of the instance.

        Raises:
            KeyError: `instance_name` is not registered.
        """
        self.tool_instances.pop(instance_name)["executor"].close()

    @override
    def close(self) -> None:
        """Unregister all instances."""
        for instance_name in list(self.tool_instances):
            self.unregister(instance_name)


class _SinglePackageSource(BaseSource):
    """Resolves every name to the result of `load_package`."""

    name = "servicegrid"

    def __init__(self, load_package: Callable[[], PackageTool]) -> None:
        self._load_package = load_package

    @override
    def find_tool(self, name: str) -> PackageTool:
        return self._load_package()
