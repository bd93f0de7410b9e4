"""Loading of names that a module binds only under `if TYPE_CHECKING:`.

Only the statements that an annotation needs are executed. This happens after the module has been imported, so a
circular import succeeds. They run in a copy of the module's namespace, so the tool's code cannot see the names.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolrun_worker.arguments.sources import find_type_checking_statements

# Maps `id(namespace)` to the namespace and its loaded names. The reference prevents reuse of the `id`.
_loaded_names_by_namespace: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
# Maps `(id(namespace), name)` to the error of the statement that binds the name, so a failing import runs only once.
_cached_errors: dict[tuple[int, str], BaseException] = {}


def load_type_checking_name(
    namespace: dict[str, Any],
    name: str,
    skip_statement: Callable[[ast.stmt, str], Exception | None],
    pending_names: tuple[str, ...] = (),
) -> Any:
    """Execute the `TYPE_CHECKING` statements that bind `name`, and return its value.

    Args:
        namespace: The globals of the module.
        name: The name to load.
        skip_statement: Called with each statement and the name that it binds. If it returns an error, the statement is
            not executed and counts as failed with that error, which is not cached.
        pending_names: The names that enclosing calls are loading. They are not loaded again, which ends a cycle.

    Raises:
        NameError: No statement binds `name`.
        BaseException: The error of the first failed statement, if no other statement binds `name`.
    """
    _, loaded_names = _loaded_names_by_namespace.setdefault(id(namespace), (namespace, {}))
    if name in loaded_names:
        return loaded_names[name]
    if cached_error := _cached_errors.get((id(namespace), name)):
        raise cached_error
    errors: list[BaseException] = []
    namespace_copy = dict(namespace)
    for statement in find_type_checking_statements(namespace, name):
        # Several `import a.b` statements extend one name. Among other statements, the first that succeeds is used.
        if name in namespace_copy and not isinstance(statement, ast.Import):
            break
        referenced_names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        for dependency in sorted(referenced_names - namespace_copy.keys() - {name, *pending_names}):
            with suppress(Exception):
                namespace_copy[dependency] = load_type_checking_name(
                    namespace, dependency, skip_statement, (*pending_names, name)
                )
        if skip_error := skip_statement(statement, name):
            errors.append(skip_error)
            continue
        try:
            exec(compile(ast.Module([statement], []), "<TYPE_CHECKING>", "exec"), namespace_copy)
        except (Exception, SystemExit) as error:
            errors.append(_cached_errors.setdefault((id(namespace), name), error))
    if name not in namespace_copy:
        raise errors[0] if errors else NameError(f"name {name!r} is not defined")
    return loaded_names.setdefault(name, namespace_copy[name])
