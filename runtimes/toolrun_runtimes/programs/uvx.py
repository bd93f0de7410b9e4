"""Installs the package of a `uvx` command into a cached venv, with the installer that tools use. `uvx` never runs."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from toolrun_runtimes.environments import RequirementSet, prepare_environment
from toolrun_runtimes.environments.requirement_parser import parse_requirement, parse_requires_python
from toolrun_runtimes.environments.requirements import Requirement, merge_requirement_sets
from toolrun_runtimes.environments.venv import get_bytecode_marker_path
from toolrun_runtimes.launch import Interpreter, SandboxedCommand, SetupFailure, SetupOptions
from toolrun_runtimes.programs.launcher_options import FORWARDED_UVX_OPTIONS, parse_launcher_options
from toolrun_runtimes.programs.program import ConsentRequired, Program, ProgramUnavailable
from toolrun_runtimes.programs.search import is_executable_file
from toolrun_worker.protocol.messages import Venv

_PATH_OPTIONS = ("--default-index", "--index", "--extra-index-url", "--find-links")
_NAME_PATTERN = r"[A-Za-z0-9][\w.-]*"
# A comma between two requirements, as opposed to one between extras or version specifiers.
_REQUIREMENT_SEPARATOR_PATTERN = r",(?![^\[]*\])(?!\s*[<>=!~])"


def prepare_uvx_program(arguments: Sequence[str], options: SetupOptions, cwd: str, is_trusted: bool) -> Program:
    """Install what `uvx ARGUMENTS` would, and return the program that it would run. See `prepare_program`."""
    values, (command, *program_arguments) = parse_launcher_options("uvx", arguments, is_trusted)
    package_text = values.get("--from", [command])[-1]
    python = values.get("--python", [""])[-1]
    package = None
    if "--from" not in values and (match := re.fullmatch(r"python@?(\d[\d.]*t?)?", command)):
        command, python = "python", match[1] or python
    else:
        package = _parse_package(package_text, cwd)
    requirement_set = _read_requirements(package, values, cwd)
    if url_requirements := [item for item in requirement_set.requirements if item.url]:
        if not is_trusted:
            raise ConsentRequired(f"A requirement of {url_requirements[0].origin}")
        if options.install is not True:
            raise SetupFailure(
                "uvx names a URL or a path, but the policy restricts installation by package name. "
                "Use Policy(install=True)."
            )
    if "/" in python and not is_trusted:
        raise ConsentRequired("The uvx option --python")
    is_python_range = python.startswith((*"<>=!", "~="))
    if python and not is_python_range:
        python = _resolve_location(python, cwd) if "/" in python else re.sub(r"^(cpython|python)[@-]?", "", python)
        options = replace(options, python=python or None)
    # The installer accepts a URL or a path only among the user's own requirements.
    options = replace(
        options,
        requirements=(*options.requirements, *(item.pep508_string for item in url_requirements)),
        venv=None,
        is_strict=True,
        index_arguments=_build_index_arguments(values, cwd),
        is_offline="--offline" in values,
    )
    requirement_set = replace(
        requirement_set,
        requires_python=parse_requires_python(python, "uvx --python") if is_python_range else "",
        source_paths=("uvx",),
    )
    interpreter, venv = prepare_environment(requirement_set, options)
    if package and "--from" not in values:
        is_bare_location = package.pep508_string.startswith(package.url) and bool(package.url)
        # Unlike `package.name`, the name of the program is not normalized.
        command = _find_url_package_name(venv) if is_bare_location else re.findall(_NAME_PATTERN, command)[0]
    executable = _find_program(command, package_text, venv)
    _compile_bytecode(interpreter, venv, options)
    return Program((executable, *program_arguments), interpreter=interpreter, venv=venv)


def _parse_package(text: str, cwd: str, origin: str = "uvx") -> Requirement:
    """Parse a requirement, or uv's `NAME@VERSION` and `NAME@latest`."""
    if match := re.fullmatch(rf"({_NAME_PATTERN}(?:\[[^\]]*\])?)@(latest|v?\d[\w.!+*-]*)", text):
        text = match[1] if match[2] == "latest" else f"{match[1]}=={match[2]}"
    requirement = parse_requirement(text, origin)
    if requirement.url and (location := _resolve_location(requirement.url, cwd)) != requirement.url:
        return parse_requirement(location.join(requirement.pep508_string.rsplit(requirement.url, 1)), origin)
    return requirement


def _read_requirements(package: Requirement | None, values: dict[str, list[str]], cwd: str) -> RequirementSet:
    requirements = [package] if package else []
    for value in values.get("--with", ()):
        requirements += [
            _parse_package(text.strip(), cwd, "uvx --with") for text in re.split(_REQUIREMENT_SEPARATOR_PATTERN, value)
        ]
    requirements += [
        _parse_package(_resolve_location(path, cwd), cwd, "uvx --with-editable")
        for path in values.get("--with-editable", ())
    ]
    requirement_sets = [RequirementSet(tuple(requirements))]
    for option in ("--with-requirements", "--constraints"):
        for path in (Path(cwd, os.path.expanduser(value)) for value in values.get(option, ())):
            # This import would slow the start-up of every other command.
            from toolrun_runtimes.environments.manifests import ManifestReader

            file_set = ManifestReader(path.parent).read_requirements_file(
                path, is_constraints_file=option == "--constraints"
            )
            requirement_sets.append(file_set)
    return merge_requirement_sets(requirement_sets)


def _build_index_arguments(values: dict[str, list[str]], cwd: str) -> tuple[str, ...]:
    arguments = []
    for name in (names.split()[0] for names in FORWARDED_UVX_OPTIONS):
        for value in values.get(name, ()):
            if name in _PATH_OPTIONS:
                prefix, location = re.findall(r"(?s)^([\w.-]+=)?(.*)", value)[0]
                value = prefix + _resolve_location(location, cwd)
            arguments.append(f"{name}={value}" if value else name)
    return tuple(arguments)


def _resolve_location(location: str, cwd: str) -> str:
    """Return a URL unchanged, and a path as an absolute one, because uv runs in another directory."""
    is_url = re.match(r"[\w+.-]+://|file:", location)
    return location if is_url else os.path.normpath(os.path.join(cwd, os.path.expanduser(location)))


def _find_url_package_name(venv: Venv) -> str:
    """Return the name of the one package in `venv` that no other requires, which a bare URL or path provided."""
    from importlib.metadata import distributions

    from toolrun_runtimes.environments.imported_packages import extract_package_name

    names: set[str] = set()
    required_names: set[str] = set()
    for distribution in distributions(path=list(venv.site_packages)):
        required_names.update(map(extract_package_name, distribution.requires or ()))
        if distribution.entry_points.select(group="console_scripts"):
            names.add(extract_package_name(distribution.name))
    if len(names := names - required_names or names) != 1:
        raise SetupFailure("The uvx package has no default program. Use `uvx --from LOCATION PROGRAM`.")
    return names.pop()


def _find_program(name: str, package_text: str, venv: Venv) -> str:
    bin_directory = os.path.dirname(venv.executable)
    if "/" not in name and is_executable_file(path := f"{bin_directory}/{name}"):
        return path
    names = sorted(item for item in os.listdir(bin_directory) if not re.fullmatch(r"python[\d.]*t?", item))
    # The programs of the package itself usually resemble its name.
    names.sort(key=lambda item: item[:3] != name[:3])
    package_text = "LOCATION" if "://" in package_text else repr(package_text)
    raise ProgramUnavailable(
        f"The uvx package provides no program named {name!r}. "
        + (
            f"Use `uvx --from {package_text} PROGRAM` with one of: {', '.join(map(repr, names[:10]))}."
            if names
            else "It has no programs at all: check its name."
        )
    )


def _compile_bytecode(interpreter: Interpreter, venv: Venv, options: SetupOptions) -> None:
    """Compile `venv` once. Its program cannot write bytecode, and would compile its imports at every start."""
    if not venv.caches_bytecode or (marker_path := get_bytecode_marker_path(venv)).exists():
        return
    # With -I and -S, no module or `.pth` file of the venv runs.
    argv = (interpreter.executable, "-I", "-S", "-Wignore", "-m", "compileall", "-qq", "-x", "/site-packages/.*/tests/")
    command = SandboxedCommand(
        (*argv, *venv.site_packages),
        interpreter,
        "/",
        writable_paths=venv.site_packages,
        timeout_seconds=options.timeout_seconds,
    )
    exit_code, _ = options.run_sandboxed(command)
    options.cancellation.raise_if_cancelled()
    # The exit code is 1 if a file has invalid syntax.
    if exit_code in (0, 1):
        with suppress(OSError):
            marker_path.touch()
