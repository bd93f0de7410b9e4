"""Determines which values are mutable, and which expressions only read them. An unknown value counts as mutable.

The *container depth* of a value is the number of lookups that it takes to get past its mutable containers: 0 for
`"a"`, 1 for `{"a": 1}`, 2 for `{"a": []}`. The *safe depth* of a reference is the greatest container depth for which
the reference neither mutates a container nor lets one escape: 1 for `table[key]`. A variable is mutable state if its
container depth exceeds the safe depth of any reference to it.
"""

import ast
import math

from toolrun_runtimes.source_files.ast_parsing import (
    DefinitionNode,
    FunctionNode,
    get_assignments,
    get_callee_name,
    get_dotted_name,
)
from toolrun_runtimes.source_files.candidates import ToolMarkerDetector

# The container depth of an object of unknown structure. It exceeds every safe depth.
OPAQUE_DEPTH = math.inf
READ_ONLY_METHODS = frozenset(("copy", "count", "get", "index", "items", "keys", "values"))

# The safe depth of a reference that is safe for any container, but not for an opaque object.
_ANY_CONTAINER_DEPTH = 1000

# Callables whose result is immutable or is not considered state. `module.` matches every member of that module.
_CONSTANT_CALL_PREFIXES = tuple(name if name.endswith(".") else f"{name}(" for name in (
    "abs", "bool", "bytes", "chr", "complex", "float", "frozenset", "int", "len", "ord", "property", "range",
    "repr", "round", "str", "str.maketrans", "sum", "collections.namedtuple", "dataclasses.field",
    "datetime.date", "datetime.datetime", "datetime.timedelta", "datetime.timezone", "decimal.Decimal",
    "enum.", "fractions.Fraction", "logging.getLogger", "math.", "msgspec.Meta", "os.environ.get",
    "os.getcwd", "os.getenv", "os.path.", "pathlib.", "pydantic.ConfigDict", "pydantic.Field",
    "pydantic.PrivateAttr", "re.compile", "string.Template", "struct.Struct", "structlog.get_logger",
    "textwrap.dedent", "typing.NamedTuple", "typing.NewType", "typing.ParamSpec", "typing.TypeVar",
    "typing.TypedDict", "zoneinfo.ZoneInfo",
))  # fmt: skip
# Methods of strings and paths that return a string or a path.
_CONSTANT_METHODS = frozenset((
    "absolute", "decode", "encode", "expanduser", "format", "join", "joinpath", "lower", "lstrip", "replace",
    "resolve", "rstrip", "strip", "upper", "with_name", "with_suffix",
))  # fmt: skip
_STATELESS_DECORATORS = frozenset((
    "abstractmethod", "asynccontextmanager", "cached_property", "classmethod", "computed_field",
    "contextmanager", "dataclass", "deleter", "field_serializer", "field_validator", "final",
    "model_validator", "overload", "override", "property", "runtime_checkable", "setter", "staticmethod",
    "total_ordering", "unique", "validator", "wraps",
))  # fmt: skip
# Subclasses of these copy their field defaults for each instance.
_MODEL_BASE_CLASSES = ("BaseModel", "BaseSettings", "Struct")
# Functions that read a container and keep no reference to any part of it.
_READ_ONLY_FUNCTIONS = frozenset((
    ".join", "bool", "copy.deepcopy", "isinstance", "json.dumps", "len", "print", "repr", "str",
))  # fmt: skip
# Functions that do not mutate a container, but may return its items.
_ITERATING_FUNCTIONS = frozenset((
    "all", "any", "dict", "enumerate", "frozenset", "list", "max", "min", "random.choice",
    "random.sample", "reversed", "set", "sorted", "sum", "tuple", "zip",
))  # fmt: skip


class MutabilityAnalyzer:
    """Analyzes the expressions and definitions of one module, whose imports `marker_detector` resolves."""

    def __init__(self, marker_detector: ToolMarkerDetector) -> None:
        self._marker_detector = marker_detector

    def compute_container_depth(self, value: ast.AST) -> float:
        """Return the container depth of `value`. A variable in it adds nothing, since it is analyzed separately."""
        max_depth = 0.0
        stack = [(value, 0)]
        while stack:
            node, depth = stack.pop()
            if isinstance(node, ast.List | ast.Set | ast.Dict | ast.ListComp | ast.SetComp | ast.DictComp):
                depth += 1
            elif isinstance(node, ast.Tuple):
                # A tuple is immutable, but it adds one lookup before any mutable element.
                stack += ((element, depth + 1) for element in node.elts if not _is_immutable_literal(element))
                continue
            elif isinstance(node, ast.Call):
                if self._is_constant_call(node):
                    continue
                if not (isinstance(node.func, ast.Attribute) and node.func.attr in _CONSTANT_METHODS):
                    return OPAQUE_DEPTH
            elif isinstance(node, ast.GeneratorExp):
                return OPAQUE_DEPTH
            elif isinstance(node, ast.Lambda | ast.JoinedStr | ast.Compare | ast.comprehension):
                continue
            max_depth = max(max_depth, depth)
            children = [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
            stack += ((child, depth) for child in children)
        return max_depth

    def is_stateless_decorator(self, node: ast.expr) -> bool:
        """Return whether the decorator `node` is known to add no state."""
        return (
            self._marker_detector.is_tool_decorator(node)
            or self._marker_detector.get_qualified_name(node).rpartition(".")[2] in _STATELESS_DECORATORS
        )

    def describe_definition_state(self, node: DefinitionNode) -> str | None:
        """Describe the state stored in the function or class object itself, or return None if it has none."""
        stack = [node]
        while stack:
            definition = stack.pop()
            for decorator in definition.decorator_list:
                if not self.is_stateless_decorator(decorator):
                    return f"the decorator `@{get_callee_name(decorator)}` of `{definition.name}`"
            if isinstance(definition, FunctionNode):
                if any(
                    self.compute_container_depth(default)
                    for default in (*definition.args.defaults, *definition.args.kw_defaults)
                    if default
                ):
                    return f"a mutable default of `{definition.name}`"
            elif self._has_class_state(definition):
                return f"the class `{node.name}`"
            else:
                stack += (member for member in definition.body if isinstance(member, DefinitionNode))
        return None

    def _is_constant_call(self, call: ast.Call) -> bool:
        detector = self._marker_detector
        return detector.is_tool_builder(call) or f"{detector.get_qualified_name(call)}(".startswith(
            _CONSTANT_CALL_PREFIXES
        )

    def _has_class_state(self, node: ast.ClassDef) -> bool:
        """Return whether the class has a mutable class attribute or a metaclass, or assigns to a class attribute."""
        is_model = any(get_callee_name(base).endswith(_MODEL_BASE_CLASSES) for base in node.bases)
        for member in node.body:
            is_field = is_model and "ClassVar" not in get_callee_name(getattr(member, "annotation", None))
            if not is_field and any(self.compute_container_depth(value) for _, value in get_assignments(member)):
                return True
        return bool(node.keywords and any(keyword.arg == "metaclass" for keyword in node.keywords)) or any(
            map(_is_class_attribute_write, ast.walk(node))
        )


def compute_max_safe_depth(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> float:
    """Return the safe depth of the reference `node`. `parents` maps each node to its parent."""
    lookup_count = 0
    while True:
        parent = parents.get(node)
        method_name = node.attr if isinstance(node, ast.Attribute) else None
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if isinstance(parent, ast.Subscript) and parent.value is node and isinstance(parent.ctx, ast.Load):
            if isinstance(parent.slice, ast.Slice):
                return lookup_count + 1
        elif is_called and method_name in READ_ONLY_METHODS:
            if method_name != "get":
                return _ANY_CONTAINER_DEPTH if method_name in ("keys", "count", "index") else lookup_count + 1
        elif isinstance(parent, ast.Attribute) and parent.attr in READ_ONLY_METHODS:
            node = parent
            continue
        else:
            break
        node, lookup_count = parent, lookup_count + 1  # type: ignore[assignment]
    function_name = ""
    if isinstance(parent, ast.Call) and not is_called:
        function_name = get_dotted_name(parent.func) or f".{getattr(parent.func, 'attr', '')}"
    if isinstance(parent, ast.Compare | ast.FormattedValue) or function_name in _READ_ONLY_FUNCTIONS:
        return _ANY_CONTAINER_DEPTH
    is_iterated = getattr(parent, "iter", None) is node or isinstance(parent, ast.Starred)
    return lookup_count + (is_iterated or function_name in _ITERATING_FUNCTIONS)


def _is_immutable_literal(node: ast.expr) -> bool:
    return (
        all(map(_is_immutable_literal, node.elts))
        if isinstance(node, ast.Tuple)
        else isinstance(node, ast.Constant | ast.UnaryOp)
    )


def _is_class_attribute_write(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and get_dotted_name(node.func) == "setattr" and node.args:
        target = node.args[0]
    elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        target = node.value
    else:
        return False
    return get_callee_name(target) in ("cls", "klass", "type") or get_callee_name(target).endswith(".__class__")
