"""Lets a project's code list the modules of its packages, whose directories the sandbox does not allow listing.

`os.listdir` and `os.scandir` answer from the host's listing, which names only modules. If the directory has other
files, that answer is given only to a caller that looks for modules. Any other caller gets the denial, so that it never
misses a data file silently.
"""

from __future__ import annotations

import os
import posix
import sys
from collections.abc import Callable, Iterable
from typing import Any

from toolrun_worker.protocol.load_specs import ModulesSpec, PackageListing


def install_listing_hooks(load_spec: ModulesSpec, sources: dict[str, bytes]) -> None:
    """Wrap the listing functions of `os`. `sources` maps the name of each project module to its source code."""
    listings = {load_spec.package_directories[name]: listing for name, listing in load_spec.package_listings.items()}
    for name, build_result in (("listdir", _list_names), ("scandir", _EntryIterator)):
        wrapper = _ListingWrapper(getattr(os, name), build_result, listings, sources)
        os.supports_fd.add(wrapper)
        setattr(os, name, wrapper)


class _ListingWrapper:
    """A callable object so that, like a built-in function, it does not become a bound method as a class attribute."""

    def __init__(
        self,
        function: Callable[..., object],
        build_result: Callable[[str, Iterable[str]], object],
        listings: dict[str, PackageListing],
        sources: dict[str, bytes],
    ) -> None:
        self.__wrapped__, self._build_result, self._listings, self._sources = function, build_result, listings, sources
        self.__module__, self.__name__, self.__qualname__ = "os", function.__name__, function.__name__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, path: Any = None) -> object:
        directory = os.fspath(path) if isinstance(path, os.PathLike) else path
        listing = self._listings.get(os.path.abspath(directory)) if isinstance(directory, str) else None
        if listing and (listing.is_complete or self._is_caller_listing_modules()):
            try:
                # The directory may be granted. Unlike the function in `os`, this one records no denial.
                posix.listdir(directory)
            except (PermissionError, FileNotFoundError):
                return self._build_result(directory, listing.entry_names)
        return self.__wrapped__() if path is None else self.__wrapped__(path)

    def _is_caller_listing_modules(self) -> bool:
        frame = sys._getframe()
        while (module_name := frame.f_globals.get("__name__")) != "pkgutil":
            if module_name in self._sources:
                return any(suffix in self._sources[module_name] for suffix in (b".py'", b'.py"'))
            if frame.f_back is None:
                return False
            frame = frame.f_back
        return True


def _list_names(directory: str, names: Iterable[str]) -> list[str]:
    return list(names)


class _Entry:
    """The interface of `os.DirEntry`, which cannot be instantiated."""

    def __init__(self, directory: str, name: str) -> None:
        self.name, self.path = name, os.path.join(directory, name)

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self.name.endswith(".py")

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return not self.is_file()

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino


class _EntryIterator:
    """The interface of the result of `os.scandir`."""

    def __init__(self, directory: str, names: Iterable[str]) -> None:
        self._entries = (_Entry(directory, name) for name in names)

    def __iter__(self) -> _EntryIterator:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _EntryIterator:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()
