"""Tools in packages that are installed in the host's environment. The host locates them but never imports them."""

from typing import TYPE_CHECKING, override

from toolrun_runtimes.base import ExportedCode, ToolDefinition, ToolGroup
from toolrun_runtimes.host_functions.host_environment import build_host_launch_spec
from toolrun_runtimes.launch import LaunchSpec, SetupOptions
from toolrun_worker.protocol.load_specs import ToolLocator

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.candidates import ToolCandidate
    from toolrun_runtimes.source_files.signatures import StaticSignature


class InstalledModuleGroup(ToolGroup):
    """The tools of one installed module. Its state is not analyzed, so all of them are assumed to share it."""

    def __init__(self, module_name: str, location: str) -> None:
        self.tool_locators: dict[str, ToolLocator] = {}
        self.module_name = module_name
        self.location = location
        self.state_descriptions = (f"the module `{module_name}`",)

    @property
    @override
    def tool_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.tool_locators)

    @property
    @override
    def key(self) -> str:  # type: ignore[override]
        return f"installed:{self.location}:{self.module_name}:{self.tool_names}"

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        return build_host_launch_spec(self.tool_locators, [self.module_name])

    @override
    def export_code(self) -> ExportedCode:
        # Imported on demand, because only a cluster needs this module.
        from toolrun_runtimes.host_functions.code_export import export_host_modules

        return export_host_modules(build_host_launch_spec(self.tool_locators, [self.module_name]))

    @override
    def compute_content_hash(self) -> str:
        """Hash the location and the names, not the code, since the user installed that code in the host."""
        # `hashlib` loads OpenSSL, which listing does not need.
        from hashlib import sha256

        return sha256(ascii(self.key).encode()).hexdigest()


class InstalledTool(ToolDefinition):
    """A tool in an installed module. The constructor adds it to `group`.

    `candidate` is its definition in `source_code`, or None if a scan did not find one.
    """

    def __init__(
        self,
        name: str,
        source: str,
        group: InstalledModuleGroup,
        locator: ToolLocator,
        description: str,
        candidate: ToolCandidate | None = None,
        source_code: bytes = b"",
    ) -> None:
        self.name = name
        self.description = description
        self.source = source
        self.class_name = candidate.attribute if candidate and candidate.kind == "class" else None
        self._group = group
        self._candidate = candidate
        self._source_code = source_code
        group.tool_locators[name] = locator

    @override
    def get_signature(self) -> StaticSignature | None:
        # Imported on demand, because listing does not need signatures.
        from toolrun_runtimes.source_files.signatures import build_static_signature

        return build_static_signature(self._candidate, self._source_code) if self._candidate else None

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self._group
