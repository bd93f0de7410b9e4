"""Finds the top-level names of a file that could be tools, with the tool name and description that each declares.

A candidate is *marked* if a decorator, a base class or a builder call such as `Tool(func=f)` declares it to be a
tool. `scanner` decides which candidates become tools.
"""

import ast
import sys
from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from toolrun_runtimes.source_files.ast_parsing import (
    FunctionNode,
    Import,
    clean_docstring,
    find_imports,
    get_assignments,
    get_callee_name,
    get_dotted_name,
    get_string_literal,
    iter_statements,
)
from toolrun_runtimes.source_files.declared_metadata import (
    FUNCTION_KEYWORDS,
    DeclaredMetadata,
    MetadataReader,
    find_function_argument,
)
from toolrun_worker.frameworks import RUN_METHOD_NAMES, find_framework_adapter

# These names mark a tool regardless of their module: many libraries export `tool`, and servers and agents have a
# method of that name.
_GENERIC_DECORATOR_NAMES = ("tool", "tool_plain", "function_tool")
_REGISTRATION_FUNCTION_NAMES = ("add_tool", "add_function", "register_tool")

# These run methods receive one dict of arguments, so their signature is not that of the tool.
_DICT_RUN_METHOD_NAMES = ("run_async", "acall")
_MAX_HIERARCHY_SIZE = 32


class ToolCandidate(Struct, frozen=True):
    """A callable or tool object that a module defines."""

    name: str
    # The module attribute that holds the candidate.
    attribute: str
    line: int
    # The candidate's index or key, if that attribute is a list or a dict.
    item: int | str | None = None
    # The candidate's name, if it is a method of that attribute.
    method: str | None = None
    # "class" means a tool class or an instance of one.
    kind: Literal["function", "class"] = "function"
    docstring: str = ""
    # Declared by a decorator or a class attribute. Takes precedence over `docstring`.
    description: str | None = None
    is_marked: bool = False
    # The qualified name of the decorator, builder or toolkit base class that marks it.
    marker_name: str = ""
    # If the attribute holds a wrapper object of an unknown library, the name of the function in it.
    wrapped_name: str | None = None
    # The line number of the `def` that declares its parameters, and whether the first parameter is `self`.
    signature_line: int | None = None
    is_bound: bool = False
    # Other module attributes that refer to the same tool.
    aliases: tuple[str, ...] = ()

    @property
    def full_description(self) -> str:
        """The declared description, or else the docstring, without indentation."""
        return clean_docstring(self.description or self.docstring)


class ToolMarkerDetector:
    """Recognizes tool decorators, builders and base classes, using a file's `imports` to resolve names."""

    def __init__(self, imports: Collection[Import]) -> None:
        self._qualified_names = {statement.bound_name: statement.qualified_name for statement in imports}
        imported_names = (f"{statement.module}.{statement.member}" for statement in imports if not statement.level)
        # The adapter for each of `imports` that is from a framework.
        self.adapters = list(filter(None, map(find_framework_adapter, imported_names)))

    def get_qualified_name(self, node: ast.expr) -> str:
        """Return the dotted name that `node` references or calls, with import aliases expanded."""
        variable, separator, attributes = get_callee_name(node).partition(".")
        return self._qualified_names.get(variable, variable) + separator + attributes

    def is_tool_decorator(self, node: ast.expr) -> bool:
        """Return whether `node` references or calls something that converts a function to a tool."""
        qualified_name = self.get_qualified_name(node)
        if qualified_name.rpartition(".")[2] in _GENERIC_DECORATOR_NAMES:
            # The `tool` of a CrewAI project marks a method that returns a tool.
            return not qualified_name.startswith("crewai.project.")
        adapter = find_framework_adapter(qualified_name)
        return adapter is not None and any(qualified_name.endswith(f".{name}") for name in adapter.builder_names)

    def is_tool_builder(self, node: ast.expr) -> bool:
        """Return whether `node` is a call that converts a function to a tool or registers it as one."""
        if not isinstance(node, ast.Call):
            return False
        return (
            self.is_tool_decorator(node)
            or self.get_qualified_name(node).rpartition(".")[2] in _REGISTRATION_FUNCTION_NAMES
        )

    def is_tool_base_class(self, node: ast.expr) -> bool:
        """Return whether a subclass of `node` is a tool class."""
        qualified_name = self.get_qualified_name(node)
        adapter, name = find_framework_adapter(qualified_name), qualified_name.rpartition(".")[2]
        return (
            name == "BaseTool"
            or (adapter is not None and name in adapter.base_class_names)
            or is_prebuilt_tool_class(qualified_name)
        )


class CandidateCollector:
    """Collects the candidates of the module `tree` into `by_attribute`. A later binding replaces an earlier one."""

    def __init__(self, tree: ast.Module, source: bytes) -> None:
        self.imports = find_imports(tree, source)
        self.marker_detector = ToolMarkerDetector(self.imports)
        self.by_attribute: dict[str, ToolCandidate] = {}
        self.classes: dict[str, ast.ClassDef] = {}
        # The tool classes whose framework also treats the file's unmarked functions as tools.
        self.classes_allowing_functions: set[str] = set()
        self.classes_by_instance_name: dict[str, ast.ClassDef] = {}
        # The methods that a call such as `server.add_tool(instance.method)` registers.
        self.registered_methods: list[ToolCandidate] = []
        self.metadata_reader = MetadataReader()
        self._first_instantiations: dict[str, ast.Call] = {}
        self._functions: dict[str, FunctionNode] = {}
        for node in iter_statements(tree.body):
            self._visit_statement(node)

    def analyze_function(self, node: FunctionNode) -> ToolCandidate:
        """Return the candidate for a function definition."""
        docstring = get_string_literal(node.body[0].value) if isinstance(node.body[0], ast.Expr) else None
        candidate = ToolCandidate(
            node.name, node.name, node.lineno, docstring=docstring or "", signature_line=node.lineno
        )
        return self._apply_decorators(candidate, node) if node.decorator_list else candidate

    def collect_methods(self, class_node: ast.ClassDef) -> dict[str, ToolCandidate]:
        """Return a candidate for each method of `class_node` and of its base classes in this file."""
        return {
            node.name: replace(method := self.analyze_function(node), is_bound=_is_bound(node, method.is_marked))
            for ancestor in self.list_class_hierarchy(class_node)
            for node in ancestor.body
            if isinstance(node, FunctionNode) and not any(map(_is_property_decorator, node.decorator_list))
        }

    def analyze_expression(self, node: ast.expr, attribute: str) -> ToolCandidate | None:
        """Return the candidate that `attribute = node` defines, or None if `node` is not known to be callable."""
        default_candidate = ToolCandidate(attribute, attribute, node.lineno)
        if isinstance(node, ast.Call) and self.marker_detector.is_tool_builder(node):
            wrapped = self._find_wrapped_candidate(node)
            return self._apply_marker(
                replace(wrapped, attribute=attribute, aliases=()) if wrapped else default_candidate, node
            )
        if isinstance(node, ast.Call):
            return self._analyze_call(node, default_candidate)
        if isinstance(node, ast.Name) and (original := self.by_attribute.get(node.id)):
            name = original.name if original.is_marked else attribute
            return replace(original, name=name, attribute=attribute, aliases=(original.attribute,) * original.is_marked)
        if isinstance(node, ast.Attribute):
            owner = get_dotted_name(node.value)
            class_node = self.classes_by_instance_name.get(owner) or self.classes.get(owner)
            method = self.collect_methods(class_node).get(node.attr) if class_node else None
            name = method.name if method and method.is_marked else attribute
            return method and replace(method, name=name, attribute=attribute, line=node.lineno)
        return default_candidate if isinstance(node, ast.Lambda) else None

    def _visit_statement(self, node: ast.AST) -> None:
        if isinstance(node, FunctionNode):
            self._functions[node.name] = node
            self.by_attribute[node.name] = self.analyze_function(node)
        elif isinstance(node, ast.ClassDef):
            self.classes[node.name] = node
            self._bind_attribute(node.name, self._analyze_class(node) or self._analyze_decorated_class(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            self._mark_registered_functions(node.value)
        for name, value in get_assignments(node):
            if (literal := get_string_literal(value)) is not None:
                self.metadata_reader.string_constants[name] = literal
            elif isinstance(value, ast.Call) and get_callee_name(value) in self.classes:
                self.classes_by_instance_name[name] = self.classes[get_callee_name(value)]
            self._bind_attribute(name, self.analyze_expression(value, name))

    def _bind_attribute(self, attribute: str, candidate: ToolCandidate | None) -> None:
        self.by_attribute.pop(attribute, None)
        if candidate:
            self.by_attribute[attribute] = candidate

    def _analyze_call(self, call: ast.Call, default_candidate: ToolCandidate) -> ToolCandidate | None:
        """Return the candidate for the result of `call`: a tool instance, a wrapped function or a closure."""
        target, qualified_name = (
            self.by_attribute.get(get_callee_name(call)),
            self.marker_detector.get_qualified_name(call),
        )
        if target and target.kind == "class" and get_callee_name(call) in self.classes:
            # The first instance of a tool class replaces the class as that tool, so that its arguments are used.
            is_first_instance = self._first_instantiations.setdefault(target.attribute, call) is call
            instance = replace(target, attribute=default_candidate.attribute, line=default_candidate.line)
            instance = (
                replace(instance, aliases=(target.attribute,))
                if is_first_instance
                else replace(instance, name=default_candidate.name)
            )
            return _apply_metadata(
                instance, self.metadata_reader.read_call_metadata(call, accepts_positional_name=False)
            )
        if is_prebuilt_tool_class(qualified_name):
            metadata = self.metadata_reader.read_call_metadata(call, accepts_positional_name=False)
            return _apply_metadata(replace(default_candidate, kind="class"), metadata)
        if function := self._find_wrapper_function(call):
            wrapper = replace(
                function,
                attribute=default_candidate.attribute,
                line=default_candidate.line,
                wrapped_name=function.name,
                aliases=(function.attribute,)
                * (function.attribute in self._functions.keys() - {default_candidate.name}),
            )
            return self._apply_marker(wrapper, call)
        # `g = functools.partial(f, ...)` or `f = decorate(f)`.
        wrapped = self.by_attribute.get(get_dotted_name(call.args[0])) if call.args else None
        if wrapped and (qualified_name.startswith("functools.") or wrapped.attribute == default_candidate.attribute):
            return replace(default_candidate, docstring=wrapped.docstring)
        if target and (factory := self._functions.get(target.attribute)):
            return self._analyze_factory_result(factory, default_candidate)
        return None

    def _analyze_factory_result(self, factory: FunctionNode, default_candidate: ToolCandidate) -> ToolCandidate | None:
        """Return the candidate for the function that `factory` defines and returns, if there is one."""
        statements = list(iter_statements(factory.body))
        nested_functions = {node.name: node for node in statements if isinstance(node, FunctionNode)}
        for return_value in (node.value for node in statements if isinstance(node, ast.Return) and node.value):
            if function := nested_functions.get(get_dotted_name(return_value)):
                return replace(
                    self.analyze_function(function),
                    name=default_candidate.name,
                    attribute=default_candidate.attribute,
                    line=default_candidate.line,
                )
            if isinstance(return_value, ast.Lambda) or self.marker_detector.is_tool_builder(return_value):
                return default_candidate
        return None

    def _mark_registered_functions(self, call: ast.Call) -> None:
        """Mark `f` in `server.add_tool(f)` and in `registry.add(Tool(function=f))`."""
        for node in (node for node in (call, *call.args) if isinstance(node, ast.Call)):
            is_builder = self.marker_detector.is_tool_builder(node)
            candidate = self._find_wrapped_candidate(node) if is_builder else self._find_wrapper_function(node)
            if candidate and isinstance(argument := find_function_argument(node), ast.Attribute):
                method = replace(candidate, attribute=get_dotted_name(argument.value), method=argument.attr)
                self.registered_methods.append(self._apply_marker(method, node))
            elif candidate:
                self._bind_attribute(candidate.attribute, self._apply_marker(candidate, node))

    def _find_wrapped_candidate(self, builder_call: ast.Call) -> ToolCandidate | None:
        argument = find_function_argument(builder_call)
        if isinstance(argument, ast.Attribute):
            return self.analyze_expression(argument, argument.attr)
        return self.by_attribute.get(get_dotted_name(argument))

    def _find_wrapper_function(self, call: ast.Call) -> ToolCandidate | None:
        """Return the function in `Wrapper(name="name", func=f)`, where `Wrapper` is not from a known library."""
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if not self.metadata_reader.evaluate_string(keywords.get("name")):
            return None
        qualified_name = self.marker_detector.get_qualified_name(call)
        if find_framework_adapter(qualified_name) or qualified_name.partition(".")[0] in sys.stdlib_module_names:
            return None
        callee_name = qualified_name.rpartition(".")[2].lower()
        # Other calls also take a name and a function, such as `scheduler.add_job(f, name="name")`.
        is_tool_like = "tool" in callee_name or ("description" in keywords and "agent" not in callee_name)
        if not is_tool_like and not qualified_name.rpartition(".")[2][:1].isupper():
            return None
        arguments = [
            *call.args,
            *(value for name, value in keywords.items() if is_tool_like or name in FUNCTION_KEYWORDS),
        ]
        arguments.sort(key=lambda argument: argument is not find_function_argument(call))
        for argument in (
            argument for argument in arguments if isinstance(argument, ast.Name | ast.Attribute | ast.Lambda)
        ):
            name = get_dotted_name(argument).rpartition(".")[2] or "<lambda>"
            if (function := self.analyze_expression(argument, name)) and not (
                function.is_marked or function.kind == "class"
            ):
                return replace(function, name=name)
        # A function that another project file defines.
        argument_name = get_dotted_name(find_function_argument(call))
        is_imported_function = is_tool_like and any(
            statement.alias == argument_name == statement.member and argument_name.islower()
            for statement in self.imports
        )
        return ToolCandidate(argument_name, argument_name, call.lineno) if is_imported_function else None

    def _apply_decorators(self, candidate: ToolCandidate, node: FunctionNode | ast.ClassDef) -> ToolCandidate:
        for decorator in filter(self.marker_detector.is_tool_decorator, node.decorator_list):
            candidate = self._apply_marker(candidate, decorator)
        return candidate

    def _apply_marker(self, candidate: ToolCandidate, marker: ast.expr) -> ToolCandidate:
        """Mark `candidate`, and apply what the decorator or builder call `marker` declares."""
        candidate = replace(candidate, is_marked=True, marker_name=self.marker_detector.get_qualified_name(marker))
        # LlamaIndex supplies these parameters, so the function's signature is not that of the tool.
        if any(keyword.arg == "partial_params" for keyword in getattr(marker, "keywords", ())):
            candidate = replace(candidate, signature_line=None)
        return _apply_metadata(candidate, self.metadata_reader.read_call_metadata(marker))

    def _analyze_decorated_class(self, node: ast.ClassDef) -> ToolCandidate | None:
        """Return the candidate for `node` if it has a tool decorator, which treats it like any other callable."""
        candidate = self._apply_decorators(ToolCandidate(node.name, node.name, node.lineno), node)
        return replace(candidate, docstring=ast.get_docstring(node, clean=False) or "") if candidate.is_marked else None

    def list_class_hierarchy(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        """Return the base classes of `node` that this file defines, most distant first, followed by `node`."""
        hierarchy = [node]
        for class_node in hierarchy:
            bases = (self.classes.get(get_callee_name(base)) for base in class_node.bases)
            new_bases = [base for base in bases if base and base not in hierarchy]
            hierarchy += new_bases[: max(0, _MAX_HIERARCHY_SIZE - len(hierarchy))]
        return hierarchy[::-1]

    def _analyze_class(self, node: ast.ClassDef) -> ToolCandidate | None:
        """Return the candidate for `node` if it is a concrete tool class."""
        hierarchy = self.list_class_hierarchy(node)
        bases = [base for class_node in hierarchy for base in class_node.bases]
        if not bases:
            return None
        methods = self.collect_methods(node)
        run_method = next((methods[name] for name in RUN_METHOD_NAMES if name in methods), None)
        candidate = ToolCandidate(node.name, node.name, node.lineno, kind="class", is_marked=True, is_bound=True)
        for class_node in hierarchy:
            candidate = _apply_metadata(candidate, self.metadata_reader.read_class_metadata(class_node))
        has_tool_base_class = any(map(self.marker_detector.is_tool_base_class, bases))
        # A base class in another file is not analyzed, so a run method, a name and a description also identify a tool.
        has_tool_members = run_method is not None and candidate.description is not None and candidate.name != node.name
        is_runnable = run_method is not None or any(
            is_prebuilt_tool_class(self.marker_detector.get_qualified_name(base)) for base in bases
        )
        is_abstract = any(
            "abstractmethod" in map(get_dotted_name, getattr(member, "decorator_list", ())) for member in node.body
        )
        if not (has_tool_base_class or has_tool_members) or not is_runnable or is_abstract:
            return None
        adapters = (find_framework_adapter(self.marker_detector.get_qualified_name(base)) for base in bases)
        if any(adapter and adapter.mixes_functions_and_classes for adapter in adapters):
            self.classes_allowing_functions.add(node.name)
        docstring = ast.get_docstring(node, clean=False) or (run_method.docstring if run_method else "")
        has_signature = run_method is not None and run_method.attribute not in _DICT_RUN_METHOD_NAMES
        return replace(
            candidate,
            docstring=docstring,
            signature_line=run_method.signature_line if run_method and has_signature else None,
        )


def is_prebuilt_tool_class(qualified_name: str) -> bool:
    """Return whether `qualified_name` is a concrete tool class of a framework, such as `DuckDuckGoSearchRun`."""
    adapter, name = find_framework_adapter(qualified_name), qualified_name.rpartition(".")[2]
    if (
        adapter is None
        or not adapter.has_prebuilt_tools
        or name in (*adapter.base_class_names, *adapter.builder_names, "BaseTool")
        or not name[:1].isupper()
    ):
        return False
    is_input_model = name.endswith(("Input", "Schema", "Wrapper"))
    return name.endswith("Tool") or (
        qualified_name.startswith(("langchain_community.tools.", "langchain_tavily.")) and not is_input_model
    )


def _apply_metadata(candidate: ToolCandidate, metadata: DeclaredMetadata) -> ToolCandidate:
    name, description = metadata
    return replace(candidate, name=name or candidate.name, description=description or candidate.description)


def _is_bound(method: FunctionNode, is_marked: bool) -> bool:
    """Return whether the first parameter of `method` is not an argument. A class may merely group marked functions."""
    if is_marked:
        return any(node.arg in ("self", "cls") for node in (*method.args.posonlyargs, *method.args.args)[:1])
    return "staticmethod" not in map(get_dotted_name, method.decorator_list)


def _is_property_decorator(decorator: ast.expr) -> bool:
    return get_dotted_name(decorator).endswith(("property", ".setter", ".deleter"))
