"""Reads and parses untrusted Python source, and queries its AST.

Reads and the parser's memory are bounded, and every parser failure becomes a `SourceParseError`. No query is recursive,
because an AST can be thousands of levels deep.
"""

import ast
import codecs
import os
import re
import sys
import warnings
from collections.abc import Iterator

from msgspec import Struct

from toolrun_runtimes.file_io import read_regular_file

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
DefinitionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

INIT_FILE_NAME = "__init__.py"
MAX_SOURCE_BYTES = 5 * 2**20
# The parser needs up to 1 KiB of memory per byte of source, so no larger source reaches it unchecked.
MAX_UNREDUCED_SOURCE_BYTES = 128 * 2**10

_PARSER_FILE_NAME = "<toolrun scan>"
# An encoding declaration for punycode or IDNA. Both decode in quadratic time, and no editor saves files in them.
_SLOW_ENCODING_PATTERN = rb"(?i)(?:[^\r\n]*(?:\r\n?|\n))?[ \t\f]*#[^\r\n]*coding[:=][ \t]*[-_.]*(punycode|idna)"
_BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")
_COMPOUND_NODE_TYPES = frozenset(
    node_type for node_type in (*ast.stmt.__subclasses__(), ast.ExceptHandler, ast.match_case)
    if any(field_name in getattr(node_type, "_fields", ()) for field_name in _BLOCK_FIELDS)
)  # fmt: skip
_CONDITIONS_FALSE_ON_IMPORT = (
    "__name__ == '__main__'",
    "'__main__' == __name__",
    "TYPE_CHECKING",
    "typing.TYPE_CHECKING",
)
_DYNAMIC_IMPORT_FUNCTIONS = ("import_module", "__import__")


class SourceParseError(Exception):
    """The source cannot be parsed. The caller prefixes the message with the file's path."""


class Import(Struct, frozen=True):
    """One imported name. A statement that imports several names produces one `Import` for each."""

    module: str
    # The number of leading dots.
    level: int = 0
    # The name after `from module import`, which may be `*`.
    member: str | None = None
    # The variable that is bound. None for `import a.b`, which binds `a` to the top-level package.
    alias: str | None = None

    @property
    def bound_name(self) -> str:
        """The variable that the import binds."""
        return self.alias or self.module.partition(".")[0]

    @property
    def qualified_name(self) -> str:
        """The dotted name of the object that `bound_name` refers to."""
        return "." * self.level + ".".join(filter(None, (self.module, self.member))) if self.alias else self.bound_name


def read_source(path: str) -> bytes:
    """Return the content of the regular file at `path`, which must not be a symlink, or raise `SetupFailure`."""
    return read_regular_file(path, MAX_SOURCE_BYTES, os.O_NOFOLLOW)


def parse_source(source: bytes) -> ast.Module:
    """Return the AST of `source`, or raise `SourceParseError`.

    If `source` exceeds `MAX_UNREDUCED_SOURCE_BYTES`, its data literals may lack elements: see `source_reduction`.
    """
    has_slow_encoding = b"coding" in source and re.match(_SLOW_ENCODING_PATTERN, source)
    if has_slow_encoding or source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SourceParseError("line 1: unsupported file encoding (UTF-16, punycode or IDNA): save it as UTF-8")
    # The parser warns about invalid escape sequences. A scan must not emit those warnings in the host program.
    warnings.filterwarnings("ignore", module=_PARSER_FILE_NAME)
    try:
        if len(source) <= MAX_UNREDUCED_SOURCE_BYTES:
            return _parse_with_new_syntax_fallback(source)
        # Imported on demand, so that listing small files does not load the tokenizer.
        from toolrun_runtimes.source_files.source_reduction import reduce_source

        return _parse_with_new_syntax_fallback(reduce_source(source, _is_verbatim_variable))
    except SyntaxError as error:
        raise SourceParseError(f"line {error.lineno or 1}: {type(error).__name__}: {error.msg}") from None
    except ValueError as error:
        raise SourceParseError(f"line 1: {error}") from None
    except RecursionError, MemoryError:
        raise SourceParseError("is nested too deeply to parse: split its longest expression") from None


def iter_statements(body: list[ast.stmt], *, include_nested: bool = False) -> Iterator[ast.AST]:
    """Yield, in source order, the statements of `body` that can run on import.

    The bodies of `if __name__ == "__main__"` and `if TYPE_CHECKING` are skipped. The bodies of functions and classes
    are included only if `include_nested` is true.
    """
    stack: list[ast.AST] = [*reversed(body)]
    while stack:
        node = stack.pop()
        yield node
        if type(node) not in _COMPOUND_NODE_TYPES or (not include_nested and isinstance(node, DefinitionNode)):
            continue
        skipped_field = "body" if isinstance(node, ast.If) and _is_false_on_import(node.test) else None
        for field_name in reversed(_BLOCK_FIELDS):
            if field_name != skipped_field:
                stack += reversed(getattr(node, field_name, ()))


def find_type_checking_blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Yield the body of each module-level `if TYPE_CHECKING:` statement."""
    for node in iter_statements(body):
        if isinstance(node, ast.If) and get_dotted_name(node.test) in _CONDITIONS_FALSE_ON_IMPORT:
            yield node.body


def get_header_nodes(statement: ast.AST) -> list[ast.AST]:
    """Return the child nodes of `statement`, excluding its nested blocks."""
    block_types = ast.stmt | ast.ExceptHandler | ast.match_case
    return [child for child in ast.iter_child_nodes(statement) if not isinstance(child, block_types)]


def get_dotted_name(node: ast.AST | None) -> str:
    """Return `"a.b.c"` for the expression `a.b.c`, or `""` if `node` is not a name or an attribute chain on one."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(attributes)]) if isinstance(node, ast.Name) else ""


def get_callee_name(node: ast.AST | None) -> str:
    """Return `"a.b"` for each of the expressions `a.b`, `a.b(...)` and `a.b[...]`."""
    while isinstance(node, (ast.Call, ast.Subscript)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return get_dotted_name(node)


def get_string_literal(node: ast.AST | None) -> str | None:
    """Return the value of `node` if it is a string literal, else None."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def get_assignments(statement: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return a (name, value) pair for each assignment target of `statement` that is a simple name."""
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, (ast.AnnAssign, ast.AugAssign)):
        targets = [statement.target]
    else:
        return []
    return [(target.id, statement.value) for target in targets if isinstance(target, ast.Name) and statement.value]


def is_tool_list_variable(name: str) -> bool:
    """Return whether a list or dict that is assigned to the variable `name` selects tools."""
    return "tools" in name.lower() or name.lower().startswith("tool_")


def clean_docstring(docstring: str) -> str:
    """Remove the common indentation and the surrounding whitespace of `docstring`."""
    # `inspect` is slow to import, and most docstrings have only one line.
    if "\n" not in docstring:
        return docstring.strip()
    from inspect import cleandoc

    return cleandoc(docstring).strip()


def find_imports(tree: ast.Module, source: bytes) -> tuple[Import, ...]:
    """Return the distinct imports in `tree`, including those inside functions and dynamic imports of literal names."""
    imports: list[Import] = []
    # Most files import only at the top level. Counting the keyword detects that without traversing every function.
    # The count is unreliable if the file declares an encoding.
    top_level_nodes = [node for node in tree.body if type(node) in (ast.Import, ast.ImportFrom)]
    has_only_top_level_imports = source.count(b"import") == len(top_level_nodes) and b"coding" not in source
    for node in top_level_nodes if has_only_top_level_imports else iter_statements(tree.body, include_nested=True):
        imports += read_import_statement(node)
    # Traversing every expression is slower than parsing, so it is skipped unless a dynamic import is possible.
    if b"import_module" in source or b"__import__" in source:
        imports += filter(None, map(read_dynamic_import, ast.walk(tree)))
    return tuple(dict.fromkeys(imports))


def find_type_checking_imports(tree: ast.Module, source: bytes) -> tuple[Import, ...]:
    """Return the imports under `if TYPE_CHECKING:`, which `find_imports` omits."""
    blocks = find_type_checking_blocks(tree.body) if b"TYPE_CHECKING" in source else ()
    return tuple(
        statement for block in blocks for node in iter_statements(block) for statement in read_import_statement(node)
    )


def read_import_statement(node: ast.AST) -> list[Import]:
    """Return the imports of `node`, or an empty list if it is not an import statement."""
    if isinstance(node, ast.Import):
        return [Import(alias.name, alias=alias.asname) for alias in node.names]
    return read_from_import(node) if isinstance(node, ast.ImportFrom) else []


def read_from_import(node: ast.ImportFrom) -> list[Import]:
    """Return one `Import` for each name in a `from ... import` statement."""
    return [Import(node.module or "", node.level, alias.name, alias.asname or alias.name) for alias in node.names]


def read_dynamic_import(node: ast.AST) -> Import | None:
    """Return the import performed by `import_module("name")` or `__import__("name")`, or None for any other node.

    Its alias is `<name>`, which cannot collide with a variable.
    """
    if not isinstance(node, ast.Call) or get_dotted_name(node.func).rpartition(".")[2] not in _DYNAMIC_IMPORT_FUNCTIONS:
        return None
    arguments = {keyword.arg: keyword.value for keyword in node.keywords} | dict(
        zip(("name", "package"), node.args, strict=False)
    )
    name, package = get_string_literal(arguments.get("name")), get_string_literal(arguments.get("package"))
    if not name:
        return None
    if package and name.startswith(".") and not name.startswith(".."):
        name = package + name
    module = name.lstrip(".")
    return Import(module, len(name) - len(module), alias=f"<{name}>")


def _is_verbatim_variable(name: str) -> bool:
    """Return whether the analysis reads each element in the value of the variable `name`."""
    return name == "__all__" or is_tool_list_variable(name)


def _parse_with_new_syntax_fallback(source: bytes | str) -> ast.Module:
    """Parse `source`, accepting syntax that is newer than the host's Python: the tool may run on a newer version."""
    try:
        return ast.parse(source, _PARSER_FILE_NAME)
    except SyntaxError:
        # Imported on demand, so that listing valid files does not load the tokenizer.
        from toolrun_worker.loaders.new_syntax import NEW_SYNTAX_VERSION, rewrite_new_syntax

        # The BOM prevents an encoding declaration from being applied to text that is already decoded.
        source = source.encode("utf-8-sig") if isinstance(source, str) else source
        rewritten, replacements = rewrite_new_syntax(source) if sys.version_info < NEW_SYNTAX_VERSION else ("", [])
        if not replacements:
            raise
    return ast.parse(rewritten, _PARSER_FILE_NAME)


def _is_false_on_import(condition: ast.expr) -> bool:
    if isinstance(condition, ast.Compare) and isinstance(condition.ops[0], ast.Eq):
        operands = [
            get_dotted_name(operand) or repr(get_string_literal(operand))
            for operand in (condition.left, *condition.comparators)
        ]
        return " == ".join(operands) in _CONDITIONS_FALSE_ON_IMPORT
    return get_dotted_name(condition) in _CONDITIONS_FALSE_ON_IMPORT
