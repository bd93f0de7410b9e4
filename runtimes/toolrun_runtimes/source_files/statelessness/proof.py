"""Finds the first line that prevents a set of project modules from being proved stateless."""

import ast
import os
from collections.abc import Iterable

from toolrun_runtimes.formatting import format_size
from toolrun_runtimes.source_files.ast_parsing import MAX_UNREDUCED_SOURCE_BYTES
from toolrun_runtimes.source_files.import_graph import ImportGraph
from toolrun_runtimes.source_files.statelessness.import_time import ImportTimeChecker
from toolrun_runtimes.source_files.statelessness.references import ReferenceChecker
from toolrun_runtimes.source_files.statelessness.scopes import ModuleScope, ProjectScopes, UnprovedCode

_TOO_DEEP_REASON = "is nested too deeply to analyze"


class StatelessnessProver:
    """Proves modules of `import_graph` stateless, and caches the results."""

    def __init__(self, import_graph: ImportGraph) -> None:
        # A worker may run the imports under `TYPE_CHECKING`.
        self._import_graph = import_graph.type_checking_view
        self._failures: dict[str, str | None] = {}

    def find_failure(self, paths: Iterable[str]) -> str | None:
        """Describe the first line that may keep state, in `paths` or in a module that they import, or return None."""
        for path in paths:
            if path not in self._failures:
                self._failures[path] = self._check_modules(self._import_graph.compute_import_closure([path]))
            if failure := self._failures[path]:
                return failure
        return None

    def format_failure(self, path: str, line: int, reason: str) -> str:
        """Return a phrase such as "tools.py, line 3: uses `open`"."""
        return f"{os.path.relpath(path, self._import_graph.root)}, line {line}: {reason}"

    def _check_modules(self, paths: list[str]) -> str | None:
        scopes = []
        for path in paths:
            module = self._import_graph.get_module(path)
            if module.error_message:
                return module.error_message
            # The AST of a larger file lacks the elements that `source_reduction` removes.
            if len(module.source) > MAX_UNREDUCED_SOURCE_BYTES:
                reason = f"starts a file of more than {format_size(MAX_UNREDUCED_SOURCE_BYTES)}, which is not analyzed"
                return self.format_failure(path, 1, reason)
            try:
                scopes.append(ModuleScope(self._import_graph, path))
            except RecursionError:
                return self.format_failure(path, 1, _TOO_DEEP_REASON)
        project = ProjectScopes(self._import_graph, scopes)
        import_checker = ImportTimeChecker(project)
        for scope in scopes:
            reference_checker = ReferenceChecker(project, import_checker, scope)
            for statement in scope.statements:
                if failures := _check_statement(scope, statement, import_checker, reference_checker):
                    first_failure = min(failures, key=lambda failure: failure.line)
                    return self.format_failure(scope.path, first_failure.line, first_failure.reason)
        return None


def _check_statement(
    scope: ModuleScope, statement: ast.stmt, import_checker: ImportTimeChecker, reference_checker: ReferenceChecker
) -> list[UnprovedCode]:
    try:
        import_checker.check_statement(scope, statement)
        return list(reference_checker.iter_failures(statement))
    except UnprovedCode as failure:
        return [failure]
    except RecursionError:
        return [UnprovedCode(statement, _TOO_DEEP_REASON)]
