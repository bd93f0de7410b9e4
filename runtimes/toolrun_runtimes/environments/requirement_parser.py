"""Parses and normalizes untrusted requirements and version ranges. Errors omit the input, which may be a secret.

Importing `packaging` takes a quarter of the run time of a CLI command, so results are cached on disk, and `packaging`
is imported only on a cache miss.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, lru_cache, wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

import msgspec

from toolrun_runtimes import build_cache
from toolrun_runtimes.directories import ensure_private_directory, write_cache_file
from toolrun_runtimes.environments.requirements import Requirement
from toolrun_runtimes.launch import SetupFailure

if TYPE_CHECKING:
    from packaging.specifiers import Specifier

PARSE_CACHE_DIRECTORY = "requirements"
MAX_REQUIREMENT_LENGTH = 2000
# uv treats a requirement with one of these suffixes as a file name, although it is also a valid package name.
_ARCHIVE_NAME_PATTERN = re.compile(r"[^@]*\.(whl|zip|tar|t?(gz|bz2?|xz|lz)|lzma|zst)")
_URL_OR_PATH_PATTERN = re.compile(r"[.~/]|[\w+.-]+://|file:|[\w.-]+/")


def cache_parse_result[**P, T](parse: Callable[P, T]) -> Callable[P, T]:
    """Cache the results of the pure function `parse` on disk, as JSON of its annotated return type.

    Only a hash of the arguments is stored, and exceptions are not cached. An unusable cache is not an error.
    """

    @wraps(parse)
    def parse_with_cache(*args: P.args, **kwargs: P.kwargs) -> T:
        key = build_cache.compute_cache_key(
            _get_parser_fingerprint(parse.__code__.co_filename), parse.__name__, args, kwargs
        )
        with suppress(OSError, SetupFailure, ValueError):
            content = (ensure_private_directory(PARSE_CACHE_DIRECTORY) / key).read_bytes()
            return cast(T, msgspec.json.decode(content, type=parse.__annotations__["return"]))
        result = parse(*args, **kwargs)
        with suppress(OSError, SetupFailure, ValueError):
            write_cache_file(PARSE_CACHE_DIRECTORY, key, msgspec.json.encode(result))
        return result

    return parse_with_cache


@cache_parse_result
def normalize_package_name(name: str) -> str:
    """Return the PEP 503 normalized form of `name`."""
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


def parse_requirement(text: str, origin: str, hashes: Iterable[str] = ()) -> Requirement:
    """Parse a PEP 508 string, URL or path. If it is invalid, raise a `SetupFailure` that starts with `origin`."""
    text = text.strip().replace("\t", " ")
    hashes = tuple(sorted(hashes))
    if len(text) > MAX_REQUIREMENT_LENGTH or not text.isprintable():
        raise SetupFailure(
            f"{origin}: a requirement must be one line of at most {MAX_REQUIREMENT_LENGTH} printable characters."
        )
    if _URL_OR_PATH_PATTERN.match(text) or _ARCHIVE_NAME_PATTERN.fullmatch(text):
        return _parse_url_or_path(text, origin, hashes)
    # A URL may contain credentials, so a requirement with one is not cached.
    parse = _parse_pep508 if "@" in text else _parse_pep508_with_cache
    try:
        return msgspec.structs.replace(parse(text), origin=origin, hashes=hashes)
    except ValueError, SyntaxError, RecursionError:
        raise SetupFailure(
            f"{origin}: not a valid requirement. Use a form such as `requests` or `requests>=2.31`."
        ) from None


def split_marker(requirement: Requirement) -> tuple[str, str]:
    """Return the PEP 508 string of `requirement` without its marker, and the marker, which may be empty."""
    # A URL may contain a semicolon, but no space.
    separator = " ;" if "@" in requirement.pep508_string.partition(";")[0] else ";"
    specification, _, marker = requirement.pep508_string.partition(separator)
    return specification, marker.strip()


def add_markers(requirement: Requirement, markers: Collection[str]) -> Requirement:
    """Return `requirement`, restricted to the environments that satisfy all of `markers`."""
    if not markers:
        return requirement
    specification, own_marker = split_marker(requirement)
    conjunction = " and ".join(f"({marker})" for marker in sorted({own_marker, *markers}) if marker)
    parsed = parse_requirement(f"{specification} ; {conjunction}", requirement.origin)
    return msgspec.structs.replace(requirement, pep508_string=parsed.pep508_string)


def evaluate_marker(marker: str, python_version: tuple[int, ...] = sys.version_info[:3], extra: str = "") -> bool:
    """Return whether `marker` is true for `python_version` on this machine. An empty or invalid marker is true."""
    if not marker:
        return True
    from packaging.markers import Marker

    full_version = ".".join(map(str, python_version[:3]))
    environment = dict.fromkeys(("python_full_version", "implementation_version"), full_version) | {"extra": extra}
    try:
        return Marker(marker).evaluate(environment | {"python_version": ".".join(map(str, python_version[:2]))})
    except ValueError, KeyError, RecursionError:
        return True


def parse_requires_python(text: str, origin: str) -> str:
    """Normalize the version specifiers in `text`, or raise a `SetupFailure` that starts with `origin`."""
    try:
        return _normalize_specifiers(text) if text else ""
    except ValueError:
        raise SetupFailure(f'{origin}: not a valid range of Python versions. Use a form such as ">=3.11".') from None


@lru_cache(256)
@cache_parse_result
def is_version_in_range(version: tuple[int, ...], specifiers: str) -> bool:
    """Return whether `version` satisfies the PEP 440 `specifiers`."""
    from packaging.specifiers import SpecifierSet

    return ".".join(map(str, version)) in SpecifierSet(specifiers)


@cache_parse_result
def parse_release(version: str) -> tuple[int, ...]:
    """Return the release numbers of `version`, such as `(1, 2)` for `1.2rc1`, or `()` if it is invalid."""
    from packaging.version import Version

    try:
        return Version(version).release
    except ValueError:
        return ()


@cache_parse_result
def find_minimum_release(specifiers: str) -> tuple[int, ...]:
    """Return the highest lower bound in `specifiers`, or `()` if they are invalid or have no lower bound."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        bounds = [bound for bound in SpecifierSet(specifiers) if bound.operator not in ("<", "<=", "!=")]
    except InvalidSpecifier:
        return ()
    return max((parse_release(bound.version.removesuffix(".*")) for bound in bounds), default=())


@cache
def _get_parser_fingerprint(module_path: str) -> list[tuple[str, int]]:
    """Return a value that changes when `packaging`, this module or the module at `module_path` is replaced."""
    spec = find_spec("packaging")
    paths = filter(None, (module_path, __file__, spec.origin if spec else None))
    return [(path, os.stat(path).st_ctime_ns) for path in paths if os.path.exists(path)]


def _parse_pep508(text: str) -> Requirement:
    import packaging.requirements
    from packaging.utils import canonicalize_name

    parsed = packaging.requirements.Requirement(text)
    comparisons = _format_comparisons(parsed.specifier, text.removeprefix(parsed.name))
    parsed.name = canonicalize_name(parsed.name)
    normalized = parsed.name + comparisons if comparisons else str(parsed)
    # In uv's requirements file, these would start a variable, a comment, an option, a line continuation or a path.
    if not parsed.url and re.search(r"[$#\\/]|\s-", normalized):
        raise ValueError("The requirement contains a character that is special in a requirements file.")
    return Requirement(parsed.name, normalized, "", parsed.url or "", extras=tuple(sorted(parsed.extras)))


_parse_pep508_with_cache = cache_parse_result(_parse_pep508)


@cache_parse_result
def _normalize_specifiers(text: str) -> str:
    from packaging.specifiers import SpecifierSet

    specifiers = SpecifierSet(text)
    return _format_comparisons(specifiers, text) or str(specifiers)


def _format_comparisons(specifiers: Iterable[Specifier], text: str) -> str:
    """Return the sorted `specifiers` if `text` has only comparisons with release numbers, else an empty string.

    `str(SpecifierSet)` merges equivalent clauses such as `>=1,>=1.0`. The content hashes of stored grants keep both.
    """
    clauses = [
        str(specifier)
        for specifier in specifiers
        if specifier.operator in ("==", "<", "<=", ">", ">=") and specifier.version.replace(".", "").isdigit()
    ]
    is_complete = text.replace(" ", "") == ",".join(clauses) and " ," not in f"{text},"
    return ",".join(sorted(set(clauses))) if is_complete else ""


def _parse_url_or_path(text: str, origin: str, hashes: tuple[str, ...]) -> Requirement:
    egg_match = re.search(r"[#&]egg=([\w.-]+)", text)
    extras_match = re.fullmatch(r"(.*)\[([\w,.-]+)\]", text)
    url, extras = (extras_match[1], tuple(extras_match[2].split(","))) if extras_match else (text, ())
    return Requirement(normalize_package_name(egg_match[1]) if egg_match else "", text, origin, url, hashes, extras)
