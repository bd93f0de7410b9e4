"""The adapter for Open WebUI: each public method of a class named `Tools` is a tool.

Such a file need not import Open WebUI, so its tools and injected parameters are recognized by name alone.
"""

from contextlib import suppress
from typing import NoReturn

from toolrun_worker.attribution.progress import send_progress
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks.adapter import FrameworkAdapter, InjectionRequest, ValueFactory
from toolrun_worker.frameworks.placeholder_context import log_to_stderr

TOOLKIT_CLASS_NAME = "Tools"
# Tools run inside Open WebUI's server, so they import its libraries without declaring them.
ADAPTER = FrameworkAdapter(
    distributions_by_module={
        "aiocache": "aiocache",
        "aiofiles": "aiofiles",
        "aiohttp": "aiohttp",
        "anthropic": "anthropic",
        "apscheduler": "apscheduler",
        "argon2": "argon2-cffi",
        "async_timeout": "async-timeout",
        "authlib": "authlib",
        "bcrypt": "bcrypt",
        "boto3": "boto3",
        "botocore": "botocore",
        "bs4": "beautifulsoup4",
        "chromadb": "chromadb",
        "cryptography": "cryptography",
        "cv2": "opencv-python-headless",
        "dateutil": "python-dateutil",
        "ddgs": "ddgs",
        "docx2txt": "docx2txt",
        "duckduckgo_search": "duckduckgo-search",
        "fake_useragent": "fake-useragent",
        "fastapi": "fastapi",
        "fpdf": "fpdf2",
        "ftfy": "ftfy",
        "google.genai": "google-genai",
        "googleapiclient": "google-api-python-client",
        "httpx": "httpx",
        "jinja2": "jinja2",
        "jwt": "pyjwt",
        "langchain": "langchain",
        "langchain_community": "langchain-community",
        "langchain_core": "langchain-core",
        "loguru": "loguru",
        "lxml": "lxml",
        "markdown": "markdown",
        "nltk": "nltk",
        "numpy": "numpy",
        "openai": "openai",
        "openpyxl": "openpyxl",
        "pandas": "pandas",
        "peewee": "peewee",
        "PIL": "pillow",
        "pptx": "python-pptx",
        "psutil": "psutil",
        "psycopg2": "psycopg2-binary",
        "pydantic": "pydantic",
        "pydub": "pydub",
        "pymongo": "pymongo",
        "pymysql": "pymysql",
        "pypdf": "pypdf",
        "pytube": "pytube",
        "pytz": "pytz",
        "qdrant_client": "qdrant-client",
        "rank_bm25": "rank-bm25",
        "redis": "redis",
        "requests": "requests",
        "sentence_transformers": "sentence-transformers",
        "sqlalchemy": "sqlalchemy",
        "starlette": "starlette",
        "tiktoken": "tiktoken",
        "transformers": "transformers",
        "typing_extensions": "typing-extensions",
        "urllib3": "urllib3",
        "validators": "validators",
        "xlrd": "xlrd",
        "yaml": "pyyaml",
        "youtube_transcript_api": "youtube-transcript-api",
    }
)


def parse_docstring_requirements(docstring: str) -> tuple[str, ...]:
    """Return the requirements on the `requirements:` line of a module docstring.

    Commas separate requirements, except before a version operator, as in `pydantic>=2,<3`.
    """
    # Deferred: the fork server imports this module, and only the host calls this function.
    import re

    match = re.search(r"^[ \t]*requirements:(.*)", docstring, re.MULTILINE)
    return tuple(filter(None, map(str.strip, re.split(r",(?! *[<>=!~])", match[1] if match else ""))))


def is_injected(parameter_name: str) -> bool:
    """Return whether `parameter_name` has the form of an injected parameter, such as `__user__`."""
    return parameter_name.startswith("__") and parameter_name.endswith("__")


def get_value_factory(parameter_name: str) -> ValueFactory:
    """Return the factory for an injected parameter. Only `__event_emitter__` and `__user__` have one."""
    return {"__event_emitter__": lambda request: _emit_event, "__user__": _create_user}.get(parameter_name)


async def _emit_event(event: object) -> None:
    """Report the description of a status event as progress. Any other event goes to stderr."""
    match event:
        case {"type": "status", "data": {"description": description}}:
            send_progress(message=description)
        case _:
            await log_to_stderr(event)


class _PlaceholderUser(dict[str, object]):
    """A `__user__` that has no identity. Indexing it with a missing key raises `ToolLoadError`."""

    def __missing__(self, key: str) -> NoReturn:
        raise ToolLoadError(
            f"the tool reads `__user__[{key!r}]`, which only Open WebUI can supply: "
            "declare that value as an ordinary parameter"
        )


def _create_user(request: InjectionRequest) -> object:
    """Return a user with the default `UserValves`, as Open WebUI does for one who has not changed the settings."""
    default_user = request.default if isinstance(request.default, dict) else {}
    if valves_class := getattr(request.instance, "UserValves", None):
        # A field without a default raises pydantic's `ValidationError`. The tool may not need the valves.
        with suppress(ValueError):
            return _PlaceholderUser(default_user, valves=valves_class())
    return request.default if request.default is None or request.default is default_user else _PlaceholderUser()
