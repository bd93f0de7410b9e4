"""Tiny real packages, and an index on loopback that serves them."""

import base64
import functools
import http.server
import io
import tarfile
import threading
import zipfile

# A build backend with no dependencies, so that builds need nothing but the test's own index.
BUILD_BACKEND_TEMPLATE = """
import os, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name, version, requires, module = {name!r}, {version!r}, {requires!r}, "VERSION = {version!r}"
    path = f"{{wheel_directory}}/{{name}}-{{version}}-py3-none-any.whl"
    {pre_build_code}
    info = f"{{name}}-{{version}}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{{name}}.py", module)
        fields = ["Metadata-Version: 2.1", f"Name: {{name}}", f"Version: {{version}}"]
        wheel.writestr(f"{{info}}/METADATA", "\\n".join(fields + [f"Requires-Dist: {{r}}" for r in requires]))
        wheel.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr(f"{{info}}/RECORD", "")
    {post_build_code}
    return os.path.basename(path)
"""


def build_source_tree(
    name,
    version="1.0",
    requires=(),
    build_requires=(),
    pre_build_code="",
    post_build_code="",
    has_static_metadata=False,
):
    """Return the files of a project. Its build runs `pre_build_code` and `post_build_code`."""
    project = f"[project]\nname = '{name}'\nversion = '{version}'\ndependencies = {list(requires)}\n"
    system = f"[build-system]\nrequires = {list(build_requires)}\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    return {
        "pyproject.toml": system + project * has_static_metadata,
        "backend.py": BUILD_BACKEND_TEMPLATE.format(
            name=name,
            version=version,
            requires=list(requires),
            pre_build_code=pre_build_code,
            post_build_code=post_build_code,
        ),
    }


class PackageIndex:
    def __init__(self, directory):
        self.directory = directory
        self.requests = []
        self.password = None
        # The HTTP status with which the server fails each of these paths.
        self.error_statuses = {}
        # While this event is clear, the server does not respond.
        self.responses_enabled = threading.Event()
        self.responses_enabled.set()
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                index.requests.append(self.path)
                index.responses_enabled.wait(60)
                expected = "Basic " + base64.b64encode(f"user:{index.password}".encode()).decode()
                if index.password and self.headers["Authorization"] != expected:
                    return self.send_error(401)
                if status := index.error_statuses.get(self.path):
                    return self.send_error(status)
                return super().send_head()

            def log_message(self, *arguments):
                pass

        directory.mkdir()
        self._server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=directory)
        )
        self._server.handle_error = lambda *arguments: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.responses_enabled.set()
        self._server.shutdown()
        self._server.server_close()

    def add_wheel(self, name, version="1.0", requires=(), files=None, entry_points="", tag="py3-none-any"):
        info = f"{name}-{version}.dist-info"
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        members = {
            f"{name}.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n",
            f"{info}/METADATA": "\n".join(fields + [f"Requires-Dist: {item}" for item in requires]),
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
            f"{info}/entry_points.txt": entry_points,
            **(files or {}),
        }
        members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{info}/RECORD"])
        path = self._prepare_distribution_path(name, f"{name}-{version}-{tag}.whl")
        with zipfile.ZipFile(path, "w") as archive:
            for member, text in members.items():
                archive.writestr(member, text)
        return path

    def add_sdist(self, name, version="1.0", files=None, **options):
        path = self._prepare_distribution_path(name, f"{name}-{version}.tar.gz")
        with tarfile.open(path, "w:gz") as archive:
            for member, text in (files or build_source_tree(name, version, **options)).items():
                header = tarfile.TarInfo(f"{name}-{version}/{member}")
                header.size, header.mtime = len(text.encode()), 1_700_000_000
                archive.addfile(header, io.BytesIO(text.encode()))
        return path

    def _prepare_distribution_path(self, name, filename):
        package_directory = self.directory / name.replace("_", "-")
        package_directory.mkdir(exist_ok=True)
        return package_directory / filename
