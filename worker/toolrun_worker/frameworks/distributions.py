"""Maps a module to the distribution that provides it, by fixed tables only."""

from __future__ import annotations

from collections.abc import Mapping

from toolrun_worker.frameworks import find_framework_adapter, open_webui

# Well-known modules whose distribution has another name. These are suggested and matched, but never installed.
_DISTRIBUTIONS_BY_MODULE = {
    "attr": "attrs",
    "audioop": "audioop-lts",
    "cgi": "legacy-cgi",
    "Crypto": "pycryptodome",
    "discord": "discord-py",
    "distutils": "setuptools",
    "dns": "dnspython",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "github": "pygithub",
    "google.generativeai": "google-generativeai",
    "google.protobuf": "protobuf",
    "grpc": "grpcio",
    "imghdr": "standard-imghdr",
    "jose": "python-jose",
    "magic": "python-magic",
    "MySQLdb": "mysqlclient",
    "OpenSSL": "pyopenssl",
    "pkg_resources": "setuptools<81",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "tavily": "tavily-python",
    "telegram": "python-telegram-bot",
    "websocket": "websocket-client",
    "zmq": "pyzmq",
}


def find_table_entry(distributions_by_module: Mapping[str, str], dotted_name: str) -> tuple[str, str] | None:
    """Return the longest key that is `dotted_name` or one of its parent modules, with its value."""
    while dotted_name and dotted_name not in distributions_by_module:
        dotted_name = dotted_name.rpartition(".")[0]
    return (dotted_name, distributions_by_module[dotted_name]) if dotted_name else None


def find_known_requirement(dotted_name: str) -> str | None:
    """Return the requirement that provides the module `dotted_name`, or None if no table has it."""
    adapters = filter(None, (find_framework_adapter(dotted_name), open_webui.ADAPTER))
    tables = (*(adapter.distributions_by_module for adapter in adapters), _DISTRIBUTIONS_BY_MODULE)
    return next((entry[1] for table in tables if (entry := find_table_entry(table, dotted_name))), None)
