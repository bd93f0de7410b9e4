"""The library names and attributes that stateless code may use. Any other name may hold or change state.

Before adding a name, check that neither it nor its result can write a file, change a setting of the process, or expose
a shared mutable object through `ATTRIBUTE_NAMES`. A builtin is listed under the module `builtins`.
"""

import builtins
import itertools
import math


def _qualify_names(names_by_module: dict[str, str]) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for module, names in names_by_module.items() for name in names.split())


def _join_public_names(*objects: object) -> str:
    return " ".join(name for value in objects for name in dir(value) if not name.startswith("_"))


_EXCEPTION_NAMES = " ".join(
    name for name, value in vars(builtins).items() if isinstance(value, type) and issubclass(value, BaseException)
)

# The next three tables list what may be called at import. Each returns an equal result in every worker.
# These return an immutable value.
CONSTANT_FUNCTIONS = _qualify_names({
    "builtins": "abs all any bool bytes chr complex divmod float frozenset int len max min ord pow range repr round "
    "str sum tuple",
    "collections": "namedtuple",
    "dataclasses": "field",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "enum": "auto",
    "fractions": "Fraction",
    "logging": "getLogger",
    "math": _join_public_names(math),
    "msgspec": "Meta field",
    "os": "environ.get getenv",
    "os.path": "basename dirname join normpath split splitext",
    "pydantic": "Field",
    "re": "compile escape",
    "string": "Template",
    "textwrap": "dedent",
    "typing": "NewType ParamSpec TypeVar",
    "zoneinfo": "ZoneInfo",
})  # fmt: skip
# These return a new container with the items of their arguments.
CONTAINER_FUNCTIONS = _qualify_names({
    "builtins": "dict dict.fromkeys list set sorted str.maketrans",
    "pydantic": "ConfigDict",
})  # fmt: skip
ITERATOR_FUNCTIONS = _qualify_names({"builtins": "enumerate reversed zip"})

# These modify the function or class that they receive, so they are allowed only as decorators.
DECORATORS = _qualify_names({
    "abc": "abstractmethod",
    "builtins": "classmethod property staticmethod",
    "contextlib": "asynccontextmanager contextmanager",
    "dataclasses": "dataclass",
    "enum": "unique",
    "pydantic": "computed_field field_serializer field_validator model_validator",
    "typing": "final overload override",
})  # fmt: skip
HTTP_FUNCTIONS = _qualify_names({"httpx": "get head", "requests": "get head"})

STATELESS_NAMES = CONSTANT_FUNCTIONS | CONTAINER_FUNCTIONS | ITERATOR_FUNCTIONS | HTTP_FUNCTIONS | _qualify_names({
    "__future__": "annotations",
    "abc": "ABC",
    "ast": "literal_eval",
    "asyncio": "CancelledError TimeoutError gather sleep timeout to_thread wait_for",
    "base64": "b16decode b16encode b32decode b32encode b64decode b64encode urlsafe_b64decode urlsafe_b64encode",
    "binascii": "Error crc32 hexlify unhexlify",
    "bisect": "bisect bisect_left bisect_right insort",
    "builtins": f"{_EXCEPTION_NAMES} Ellipsis NotImplemented aiter anext ascii bin bytearray callable filter format "
    "frozendict hasattr hex isinstance issubclass iter map next object oct print super",
    "calendar": "day_abbr day_name isleap month_abbr month_name monthrange timegm weekday",
    "cmath": "cos e exp isclose log phase pi polar rect sin sqrt tan",
    "collections": "Counter OrderedDict defaultdict deque",
    "collections.abc": "AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection Generator Iterable "
    "Iterator Mapping Sequence Set",
    "contextlib": "suppress",
    "copy": "copy deepcopy",
    "csv": "DictReader DictWriter Error reader writer",
    "dataclasses": "asdict astuple replace",
    "datetime": "UTC",
    "decimal": "InvalidOperation ROUND_CEILING ROUND_DOWN ROUND_FLOOR ROUND_HALF_EVEN ROUND_HALF_UP ROUND_UP",
    "difflib": "SequenceMatcher get_close_matches ndiff unified_diff",
    "enum": "Enum Flag IntEnum IntFlag StrEnum",
    "fnmatch": "fnmatch fnmatchcase",
    "functools": "cmp_to_key partial reduce",
    "hashlib": "blake2b blake2s md5 new pbkdf2_hmac sha1 sha224 sha256 sha384 sha3_256 sha3_512 sha512",
    "heapq": "heapify heappop heappush merge nlargest nsmallest",
    "hmac": "compare_digest digest new",
    "html": "escape unescape",
    "httpx": "ConnectError HTTPError HTTPStatusError RequestError Response Timeout TimeoutException",
    "io": "BytesIO StringIO",
    "ipaddress": "ip_address ip_network",
    "itertools": _join_public_names(itertools),
    "json": "JSONDecodeError dumps loads",
    "logging": "CRITICAL DEBUG ERROR INFO Logger WARNING critical debug error exception info log warning",
    "msgspec": "Struct",
    "operator": "add eq floordiv ge gt itemgetter le lt mod mul ne neg pos pow sub truediv",
    "pydantic": "BaseModel ValidationError",
    "re": "A ASCII DOTALL I IGNORECASE M MULTILINE Match Pattern S UNICODE VERBOSE X error findall finditer fullmatch "
    "match search split sub subn",
    "requests": "ConnectionError HTTPError RequestException Response Timeout",
    "requests.exceptions": "ConnectionError HTTPError JSONDecodeError RequestException Timeout",
    "secrets": "choice randbelow token_bytes token_hex token_urlsafe",
    "shlex": "join quote split",
    "statistics": "StatisticsError correlation fmean geometric_mean harmonic_mean linear_regression mean median "
    "median_high median_low mode multimode pstdev pvariance quantiles stdev variance",
    "string": "ascii_letters ascii_lowercase ascii_uppercase capwords digits hexdigits printable punctuation "
    "whitespace",
    "struct": "calcsize error pack unpack",
    "textwrap": "fill indent shorten wrap",
    "time": "gmtime localtime monotonic monotonic_ns perf_counter perf_counter_ns process_time sleep strftime strptime "
    "time time_ns",
    "tomllib": "TOMLDecodeError loads",
    "typing": "Annotated Any AsyncGenerator AsyncIterator Awaitable Callable Dict Final FrozenSet Generator Generic "
    "Iterable Iterator List Literal Mapping NamedTuple Never NoReturn NotRequired Optional Protocol Required Self "
    "Sequence Set TYPE_CHECKING Tuple Type TypeAlias TypedDict Union Unpack cast",
    "typing_extensions": "Annotated Literal NotRequired Required Self TypedDict",
    "unicodedata": "category combining lookup name normalize",
    "urllib.error": "HTTPError URLError",
    "urllib.parse": "parse_qs parse_qsl quote quote_plus unquote unquote_plus urlencode urljoin urlparse urlsplit "
    "urlunparse urlunsplit",
    "uuid": "NAMESPACE_DNS NAMESPACE_URL UUID uuid3 uuid4 uuid5",
    "zlib": "adler32 compress crc32 decompress",
    "zoneinfo": "ZoneInfoNotFoundError",
})  # fmt: skip

# These are stateless only in the uses that `references` or `import_time` accepts.
ENVIRONMENT_NAME = "os.environ"
LOGGING_SETUP_NAME = "logging.basicConfig"
STREAM_NAMES = frozenset(("sys.stderr", "sys.stdout"))
# With three arguments it creates a class whose methods are not checked, so no reference to it may be kept.
TYPE_NAME = "builtins.type"
URLOPEN_NAME = "urllib.request.urlopen"

# The names above and their modules.
IMPORTABLE_NAMES = STATELESS_NAMES | DECORATORS | STREAM_NAMES | {ENVIRONMENT_NAME, LOGGING_SETUP_NAME, URLOPEN_NAME}
IMPORTABLE_NAMES |= {name.rpartition(".")[0] for name in IMPORTABLE_NAMES} - {"builtins"} | {"urllib"}

# The classes of frameworks whose instances register tools with a decorator, as in `@server.tool`.
SERVER_CLASS_NAMES = frozenset(("Agent", "FastMCP", "FunctionToolset", "MCPServer"))

# The attributes that may be read from any object, in addition to those that the modules' own classes declare.
ATTRIBUTE_NAMES = frozenset(" ".join((
    _join_public_names(str, bytes, list, dict, set, int, float, complex, range),
    "__doc__ __name__ args errno name value",
    # `collections`, `csv`, `difflib`, `hashlib`, `io` and `string`
    "appendleft elements most_common move_to_end popleft rotate subtract total _asdict _replace fieldnames writeheader "
    "writerow writerows ratio digest hexdigest getvalue read readline readlines write safe_substitute substitute",
    # `datetime` and `time`
    "astimezone combine date day days fromisoformat fromordinal fromtimestamp hour isocalendar isoformat isoweekday "
    "max microsecond min minute month now second seconds strftime strptime time timestamp today toordinal "
    "total_seconds tzinfo tzname utc utcnow utcoffset week weekday year",
    # `decimal`, `fractions` and `re`
    "limit_denominator normalize quantize sqrt end findall finditer fullmatch group groupdict groups lastgroup match "
    "pattern search span sub subn",
    # `ipaddress`, `itertools` and `urllib.parse`
    "is_global is_private num_addresses version from_iterable fragment hostname netloc path port query scheme",
    # Loggers, and the context object of an MCP tool
    "critical debug error exception info log warning report_progress",
    # HTTP responses and pydantic models
    "code content headers is_success json ok raise_for_status reason response status status_code text url "
    "errors model_copy model_dump model_dump_json model_validate model_validate_json",
)).split())  # fmt: skip
# Library objects expose shared state through these, so they are excluded even if a class declares them.
RESERVED_ATTRIBUTE_NAMES = frozenset((
    "addFilter", "addHandler", "ag_frame", "connection", "context", "cr_frame", "deps", "filters", "get_loop",
    "gi_frame", "handlers", "manager", "mapping", "model_config", "model_fields", "register", "session_state",
    "setLevel", "state",
))  # fmt: skip
# The special names that a class may define. None of these methods is passed an object other than the instance, except
# by an explicit call of the class.
SPECIAL_MEMBER_NAMES = frozenset((
    "__bool__", "__init__", "__iter__", "__len__", "__post_init__", "__repr__", "__slots__", "__str__",
))  # fmt: skip


def is_allowed_library_name(qualified_name: str) -> bool:
    """Return whether `qualified_name` is in `STATELESS_NAMES`, or is an allowed attribute of such a name."""
    while qualified_name not in STATELESS_NAMES:
        qualified_name, _, attribute = qualified_name.rpartition(".")
        if attribute not in ATTRIBUTE_NAMES:
            return False
    return True


def is_special_name(name: str) -> bool:
    """Return whether `name` has the form `__name__`."""
    return name.startswith("__") and name.endswith("__")
