"""Finds the *leading imports* of source code: those that run before any statement that could affect them.

The host calls this for untrusted code, so it matches a bounded prefix with patterns, and does not run the parser.
"""

from __future__ import annotations

import re
import sys

_MAX_SCANNED_CHARACTERS = 4096
_MAX_IMPORT_COUNT = 32

_STATEMENT_PATTERN = r"""(?ax)
    (?:
        import [ ] (?P<modules> [\w., ]+ )
        | from [ ] (?P<package> \w[\w.]* ) [ ] import (?: [ ] (?P<names> [\w,* ]+ ) | [ ]? \( (?P<list> [\w,\s]+ ) \) )
        # A docstring, or the assignment of a number or of a string without escapes.
        | (?: \w+ [ ]? = [ ]? )? (?: -?\d[\d_.]* | "{3} [^"\\]* "{3} | "[^"\\\n]*" | '[^'\\\n]*' )
    )?
    [ \t]{0,80} (?: ; [ ]* | (?: \# [^\r\n]* )? \r?\n )
"""


def find_leading_imports(source: str) -> tuple[str, ...]:
    """Return the leading imports in order, without those of the standard library.

    Each is a module name, or `module:name` for a name that is imported from a module. A package precedes its contents.
    """
    if "import" not in (prefix := f"{source[: _MAX_SCANNED_CHARACTERS + 1]}\n"[:_MAX_SCANNED_CHARACTERS]):
        return ()
    pattern, imports = re.compile(_STATEMENT_PATTERN), []
    offset = int(prefix.startswith("\ufeff"))
    while match := pattern.match(prefix, offset):
        offset, package = match.end(), match["package"]
        items = (match["modules"] or match["names"] or match["list"] or "").split(",")
        names = [tokens[0] for item in items if (tokens := item.split())]
        for module in [package] if package else names:
            parts = module.split(".")
            imports += [".".join(parts[:length]) for length in range(1, min(len(parts), _MAX_IMPORT_COUNT) + 1)]
        if package:
            imports += [f"{package}:{name}" for name in names]
    imports = [name for name in dict.fromkeys(imports) if get_top_level_name(name) not in sys.stdlib_module_names]
    # A `__main__` module is a program.
    main_index = next((index for index, name in enumerate(imports) if "__main__" in name), len(imports))
    return tuple(imports[: min(main_index, _MAX_IMPORT_COUNT)])


def get_top_level_name(import_name: str) -> str:
    """Return the top-level module of an item of `find_leading_imports`."""
    return import_name.partition(":")[0].partition(".")[0]
