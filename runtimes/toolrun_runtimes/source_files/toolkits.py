"""Finds the tools of toolkit classes.

A *toolkit class* is one whose methods are tools: Open WebUI's `Tools`, a subclass of a framework's toolkit base class,
or any class with methods that have a tool decorator.
"""

import ast
from collections.abc import Iterator

from msgspec.structs import replace

from toolrun_runtimes.source_files.ast_parsing import (
    get_assignments,
    get_callee_name,
    get_dotted_name,
    get_string_literal,
)
from toolrun_runtimes.source_files.candidates import CandidateCollector, ToolCandidate
from toolrun_runtimes.source_files.declared_metadata import find_constructor
from toolrun_worker.frameworks import find_framework_adapter
from toolrun_worker.frameworks.open_webui import TOOLKIT_CLASS_NAME


def collect_toolkit_tools(collector: CandidateCollector, statements: list[ast.AST]) -> list[ToolCandidate]:
    """Return the tools of each toolkit class in the module whose top-level statements are `statements`.

    They are methods of the first variable that holds an instance. Without one, the worker instantiates the class. If
    that needs arguments, the class has no tools, and `skipped_tools` reports it.
    """
    base_names = {get_callee_name(base) for node in collector.classes.values() for base in node.bases}
    instance_names = {node.name: name for name, node in reversed(collector.classes_by_instance_name.items())}
    tools: list[ToolCandidate] = []
    for class_name, node in collector.classes.items():
        if class_name == TOOLKIT_CLASS_NAME and not _find_toolkit_base_name(collector, node):
            tools += (
                replace(method, attribute=class_name, method=name, is_marked=True)
                for name, method in collector.collect_methods(node).items()
                if not name.startswith("_")
            )
        elif class_name in instance_names:
            tools += (replace(tool, attribute=instance_names[class_name]) for tool in _iter_methods(collector, node))
        elif class_name not in base_names and (methods := list(_iter_methods(collector, node))):
            needs_arguments = _needs_constructor_arguments(collector, node, statements)
            tools += (
                replace(tool, attribute=class_name) for tool in methods if not (tool.is_bound and needs_arguments)
            )
    return tools


def _iter_methods(collector: CandidateCollector, node: ast.ClassDef) -> Iterator[ToolCandidate]:
    """Yield the methods of `node` that are tools. In a framework's toolkit, `method` is the registered name."""
    methods = collector.collect_methods(node)
    if not (base_name := _find_toolkit_base_name(collector, node)):
        for name, method in methods.items():
            if method.is_marked and not method.name.startswith("_"):
                yield replace(method, method=name)
        return
    for method_name, declared_name in _find_registered_methods(collector, node).items():
        if registered_method := methods.get(method_name):
            name = declared_name or registered_method.name
            yield replace(registered_method, name=name, method=name, is_marked=True, marker_name=base_name)


def _find_toolkit_base_name(collector: CandidateCollector, node: ast.ClassDef) -> str | None:
    """Return the qualified name of the framework's toolkit class from which `node` inherits, or None."""
    for base in (base for ancestor in collector.list_class_hierarchy(node) for base in ancestor.bases):
        name = collector.marker_detector.get_qualified_name(base)
        if (adapter := find_framework_adapter(name)) and name.rpartition(".")[2] in adapter.toolkit_class_names:
            return name
    return None


def _find_registered_methods(collector: CandidateCollector, node: ast.ClassDef) -> dict[str, str | None]:
    """Return the methods that `spec_functions` names or `__init__` passes on, each with its `name=`, if any."""
    declared_names: dict[str, str | None] = {}
    for ancestor in collector.list_class_hierarchy(node):
        for variable, value in (assignment for member in ancestor.body for assignment in get_assignments(member)):
            if variable == "spec_functions":
                # An item is a name, or the names of a synchronous and an asynchronous method.
                items = ((getattr(item, "elts", None) or [item])[0] for item in getattr(value, "elts", ()))
                declared_names = dict.fromkeys(filter(None, map(get_string_literal, items)))
        constructor = find_constructor(ancestor)
        for child in ast.walk(constructor) if constructor else ():
            declared_name, references = None, []
            if isinstance(child, ast.List):
                references = child.elts
            elif isinstance(child, ast.Call) and get_callee_name(child).endswith((".register", ".append")):
                declared_name, references = collector.metadata_reader.read_call_metadata(child)[0], child.args[:1]
            for owner, _, method_name in (get_dotted_name(reference).partition(".") for reference in references):
                if owner == "self":
                    declared_names[method_name] = declared_name
    return declared_names


def _needs_constructor_arguments(collector: CandidateCollector, node: ast.ClassDef, statements: list[ast.AST]) -> bool:
    """Return whether `__init__` requires arguments, or whether the module passes some when it is imported."""
    constructors = filter(None, map(find_constructor, reversed(collector.list_class_hierarchy(node))))
    if constructor := next(constructors, None):
        arguments = constructor.args
        if len(arguments.posonlyargs + arguments.args) - len(arguments.defaults) > 1 or None in arguments.kw_defaults:
            return True
    values = filter(None, (getattr(statement, "value", None) for statement in statements))
    calls = (child for value in values for child in ast.walk(value) if isinstance(child, ast.Call))
    return any(get_dotted_name(call.func) == node.name and (call.args or call.keywords) for call in calls)
