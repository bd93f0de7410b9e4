"""What is known about a tool in addition to its requirements. None of it is an input of a stored grant's hash."""

from collections.abc import Mapping, Sequence

from msgspec import Struct


class PythonPreference(Struct, frozen=True):
    """The interpreter that a tool's project asks for. Unlike a tool's own `requires-python`, it may be unavailable."""

    # The project's `requires-python`, and the file that declares it.
    requires_python: str = ""
    requires_python_path: str = ""
    # The version in `.python-version`, such as "3.12", and that file. An invalid file has a path but no version.
    pinned_version: str = ""
    pinned_version_path: str = ""


class ToolContext(Struct, frozen=True):
    """The inputs of `prepare_environment` that select the interpreter, and that omit or add requirements."""

    python_preference: PythonPreference = PythonPreference()
    # Maps each top-level module from outside the project to the source code of the project modules that import it.
    # None if the imports are unknown, in which case no requirement is omitted.
    library_importers: Mapping[str, Sequence[bytes]] | None = None
    # Maps each imported module that is in the table of one of the tool's frameworks to its requirement.
    framework_requirements: Mapping[str, str] = {}
