"""Reads the name, the description and the function that a decorator, a builder call or a tool class declares."""

import ast

from toolrun_runtimes.source_files.ast_parsing import (
    FunctionNode,
    get_assignments,
    get_callee_name,
    get_dotted_name,
    get_string_literal,
)

# A name and a description. Each is None if it is not declared as a string literal or constant.
DeclaredMetadata = tuple[str | None, str | None]

FUNCTION_KEYWORDS = (
    *("func", "function", "fn", "handler", "tool"),
    *("async_fn", "coroutine", "entrypoint", "name_or_fn", "tool_func"),
)
_NAME_KEYWORDS = ("name", "name_override", "name_or_callable", "tool_name")
_DESCRIPTION_KEYWORDS = ("description", "description_override")
# Their value is a call that has its own `name` and `description` keywords.
_METADATA_KEYWORDS = ("metadata", "tool_metadata")


class MetadataReader:
    """Reads declarations in one module. The caller adds the module's constants to `string_constants`."""

    def __init__(self) -> None:
        self.string_constants: dict[str, str] = {}

    def read_call_metadata(self, call: ast.expr, *, accepts_positional_name: bool = True) -> DeclaredMetadata:
        """Read `tool("name", "description")`, `Tool(name=...)` or `tool(name=...)(f)`."""
        name = description = None
        while isinstance(call, ast.Call):
            keywords = list(call.keywords)
            for keyword in call.keywords:
                if keyword.arg in _METADATA_KEYWORDS and get_callee_name(keyword.value).endswith("Metadata"):
                    keywords += getattr(keyword.value, "keywords", ())
            strings = {keyword.arg: self.evaluate_string(keyword.value) for keyword in keywords}
            positional_strings = list(map(self.evaluate_string, call.args)) if accepts_positional_name else []
            # The function may precede the name, as in `Tool.from_schema(f, "name", "description")`.
            start_index = int(bool(positional_strings) and positional_strings[0] is None and len(call.args) > 2)
            positional_name, *other_strings = positional_strings[start_index:] or [None]
            name = next(filter(None, (*map(strings.get, _NAME_KEYWORDS), positional_name)), name)
            descriptions = (*map(strings.get, _DESCRIPTION_KEYWORDS), *(other_strings if positional_name else ()))
            description = next(filter(None, descriptions), description)
            call = call.func
        return name, description

    def read_class_metadata(self, node: ast.ClassDef) -> DeclaredMetadata:
        """Read `name = ...`, `self.name = ...` or `super().__init__(name=...)`, and likewise the description."""
        attributes = {name: value for member in node.body for name, value in get_assignments(member)}
        for statement in constructor.body if (constructor := find_constructor(node)) else ():
            if isinstance(statement, ast.Assign) and get_dotted_name(statement.targets[0]).startswith("self."):
                attributes[get_dotted_name(statement.targets[0]).removeprefix("self.")] = statement.value
            elif isinstance(call := getattr(statement, "value", None), ast.Call) and _is_init_call(call):
                attributes |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        return self.evaluate_string(attributes.get("name")), self.evaluate_string(attributes.get("description"))

    def read_dict_metadata(self, node: ast.Dict) -> DeclaredMetadata:
        """Read `{"name": ..., "description": ...}`."""
        values = dict(zip(map(get_string_literal, node.keys), node.values, strict=True))
        return self.evaluate_string(values.get("name")), self.evaluate_string(values.get("description"))

    def evaluate_string(self, node: ast.expr | None) -> str | None:
        """Return the value of a string literal or constant, which may be the default of a `Field(...)`."""
        if isinstance(node, ast.Call) and get_callee_name(node).endswith("Field"):
            defaults = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "default")]
            node = defaults[0] if defaults else None
        literal = self.string_constants.get(node.id) if isinstance(node, ast.Name) else get_string_literal(node)
        # An escape sequence can produce a lone surrogate, which a protocol message cannot encode.
        return literal and literal.strip().encode(errors="replace").decode()


def find_function_argument(call: ast.Call) -> ast.expr | None:
    """Return the argument of a builder call that is most likely to be the tool's function."""
    keyword_values = (keyword.value for keyword in call.keywords if keyword.arg in FUNCTION_KEYWORDS)
    return next((node for node in (*keyword_values, *call.args) if not isinstance(node, ast.Constant)), None)


def find_constructor(node: ast.ClassDef) -> FunctionNode | None:
    """Return the `__init__` method that `node` itself defines, or None."""
    methods = (member for member in reversed(node.body) if isinstance(member, FunctionNode))
    return next((method for method in methods if method.name == "__init__"), None)


def _is_init_call(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr == "__init__"
