"""Parses the options of `uvx` and `npx`, which end at the first argument that is not an option."""

from collections.abc import Sequence
from enum import Enum, auto

from toolrun_runtimes.formatting import log_warning_once, sanitize_build_output
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.programs.program import ConsentRequired


class OptionKind(Enum):
    """How an option is parsed and treated."""

    FLAG = auto()
    VALUE = auto()
    # Its value is an index, a URL or a path, which needs the caller's consent.
    LOCATION = auto()
    # A flag that asks for a new installation.
    REFRESH = auto()


# Each key lists the names of one option, separated by spaces.
# The options that uv receives. `--index-url` is passed as `--default-index`, or `UV_DEFAULT_INDEX` would override it.
FORWARDED_UVX_OPTIONS = {
    "--default-index --index-url -i": OptionKind.LOCATION,
    "--index": OptionKind.LOCATION,
    "--extra-index-url": OptionKind.LOCATION,
    "--find-links -f": OptionKind.LOCATION,
    "--index-strategy": OptionKind.LOCATION,
    "--allow-insecure-host": OptionKind.LOCATION,
    "--torch-backend": OptionKind.LOCATION,
    "--prerelease": OptionKind.VALUE,
    "--resolution": OptionKind.VALUE,
    "--exclude-newer": OptionKind.VALUE,
    "--no-index": OptionKind.FLAG,
    "--system-certs --native-tls": OptionKind.FLAG,
}
_UVX_OPTIONS = {
    **FORWARDED_UVX_OPTIONS,
    "--from": OptionKind.VALUE,
    "--with -w": OptionKind.VALUE,
    "--python -p": OptionKind.VALUE,
    "--with-editable": OptionKind.LOCATION,
    "--with-requirements": OptionKind.LOCATION,
    "--constraints --constraint -c": OptionKind.LOCATION,
    "--offline": OptionKind.FLAG,
    "--refresh --reinstall --upgrade -U --no-cache -n": OptionKind.REFRESH,
    # These change only uv's output, or ask for what toolrun always does.
    "--quiet -q --verbose -v --no-progress --isolated --no-config --no-env-file --no-sources": OptionKind.FLAG,
    "--no-python-downloads --compile-bytecode": OptionKind.FLAG,
    "--color --link-mode": OptionKind.VALUE,
}
_NPX_OPTIONS = {
    "--package -p": OptionKind.VALUE,
    "--registry": OptionKind.LOCATION,
    "--ignore-scripts": OptionKind.FLAG,
    "--legacy-peer-deps": OptionKind.FLAG,
    "--offline": OptionKind.FLAG,
    "--prefer-online": OptionKind.REFRESH,
    # These change only npm's output, or ask for what toolrun always does.
    "--yes -y --quiet -q --silent -s --prefer-offline --no-audit --no-fund --no-update-notifier": OptionKind.FLAG,
    "--loglevel": OptionKind.VALUE,
}


def parse_launcher_options(
    launcher: str, arguments: Sequence[str], is_trusted: bool, logs_warnings: bool = True
) -> tuple[dict[str, list[str]], Sequence[str]]:
    """Split `arguments` into options and a command.

    Args:
        launcher: "uvx" or "npx".
        arguments: The arguments after the launcher's name.
        is_trusted: Whether the caller consents to a `LOCATION` option.
        logs_warnings: Whether to warn that a `REFRESH` option is ignored.

    Returns:
        The values of each option that is present, by its first name, and the command with its arguments. The value of
        a flag is the text after `=`, or an empty string.

    Raises:
        SetupFailure: An option is unknown, lacks its value or needs consent, or there is no command.
    """
    kinds = _UVX_OPTIONS if launcher == "uvx" else _NPX_OPTIONS
    options_by_name = {name: (names.split()[0], kind) for names, kind in kinds.items() for name in names.split()}
    values: dict[str, list[str]] = {}
    pending_arguments = list(arguments)
    while pending_arguments and pending_arguments[0].startswith("-"):
        if (argument := pending_arguments.pop(0)) == "--":
            break
        name, separator, value = argument.partition("=")
        if not name.startswith("--") and name not in options_by_name and argument[:2] in options_by_name:
            # A value or another short option follows without a space, as in `-p3.13` and `-qy`.
            name, separator, value = argument[:2], "=", argument[2:]
            if options_by_name[name][1] in (OptionKind.FLAG, OptionKind.REFRESH):
                pending_arguments.insert(0, f"-{value}")
                value = ""
        if name not in options_by_name:
            raise SetupFailure(
                f"toolrun does not support the {launcher} option {sanitize_build_output(name)!r}. Remove it, or put it "
                "after the package's name if it is an option of the program."
            )
        canonical_name, kind = options_by_name[name]
        if kind in (OptionKind.VALUE, OptionKind.LOCATION):
            if not separator and pending_arguments:
                value = pending_arguments.pop(0)
            if not value:
                raise SetupFailure(f"The {launcher} option {name} has no value. Add one.")
        if kind is OptionKind.LOCATION and not is_trusted:
            raise ConsentRequired(f"The {launcher} option {name}")
        if kind is OptionKind.REFRESH and logs_warnings:
            log_warning_once(f"Ignoring the {launcher} option {name}. To install again, run `toolrun cache prune`.")
        values.setdefault(canonical_name, []).append(value)
    if not pending_arguments or not pending_arguments[0]:
        raise SetupFailure(f"The {launcher} command names no package. Use `{launcher} PACKAGE [ARGUMENTS...]`.")
    return values, pending_arguments
