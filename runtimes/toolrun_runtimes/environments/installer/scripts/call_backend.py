"""Calls a PEP 517 hook of the project in the working directory.

Usage: call_backend.py HOOK_NAME OUTPUT_DIRECTORY BUILD_SYSTEM_JSON

BUILD_SYSTEM_JSON is the `[build-system]` table of pyproject.toml. The `build_wheel` hook writes a wheel to
OUTPUT_DIRECTORY. The result of any other hook is written to requires.json in that directory.
"""

import json
import os
import pkgutil
import sys


def main(hook_name: str, output_directory: str, build_system_json: str) -> None:
    """Import the build backend and call `hook_name`. A missing optional hook returns no requirements."""
    build_system = json.loads(build_system_json)
    sys.path[:0] = [os.path.abspath(path) for path in build_system["backend-path"]]
    backend = pkgutil.resolve_name(build_system["build-backend"])
    if hook_name == "build_wheel":
        backend.build_wheel(output_directory)
        return
    requirements: list[str] = getattr(backend, hook_name, list)()
    with open(os.path.join(output_directory, "requires.json"), "w") as file:
        json.dump(requirements, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
