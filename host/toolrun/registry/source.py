"""A registry as a tool source. Records are cached on disk, so a fetched tool still runs during a registry outage."""

import re
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote

from toolrun.errors import SetupError, ToolNotFound
from toolrun.registry.client import ToolsRegistrySDK
from toolrun.registry.errors import RegistryError, translate_setup_errors
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import PackageTool, download, is_url, response_cache
from toolrun_runtimes.packages.spec_file import PackageRecord, validate_record

# The only permitted relative link. A static registry uses it because its base URL is unknown when it is built.
STATIC_LINK_PATTERN = re.compile(r"archives/([0-9a-f]{64})\.zip")


class RegistrySource:
    """Finds tools in one registry. Its methods raise `SetupError` if the registry fails."""

    name = "registry"

    def __init__(self, url: str) -> None:
        self.client = ToolsRegistrySDK(url)
        self._tools_by_name: dict[str, PackageTool] = {}

    def find_tool(self, name: str) -> PackageTool | None:
        """Return the tool `name`, or None. A tool that is found is fetched only once per instance."""
        if package := self._tools_by_name.get(name) or self.fetch_tool(name):
            self._tools_by_name[name] = package
        return package

    def fetch_tool(self, name: str) -> PackageTool | None:
        """Like `find_tool`, but always send a request to the registry."""
        record = self._fetch_record(name)
        return None if record is None else self.build_definition(record)

    def list_definitions(self) -> list[PackageTool]:
        """Return each tool that has a valid record. `find_tool` reports the error of an invalid one."""
        packages: list[PackageTool] = []
        for record in self.client.list_all_tools():
            with suppress(SetupError):
                packages.append(self.build_definition(record))
        return packages

    def build_definition(self, raw_record: PackageRecord) -> PackageTool:
        """Validate a record from the registry, and return a tool that downloads its code on first use."""
        with translate_setup_errors():
            record = validate_record(raw_record, f"the record at {self.client.redacted_url}")
        location = f"{self.client.redacted_url}/tools/{quote(record['tool_id'])}"
        return PackageTool(record, "external", location, partial(self._download_code, record["tool_source_code_link"]))

    def _fetch_record(self, name: str) -> PackageRecord | None:
        url, ssrf_guard = self.client.build_url(f"tools/{name}"), self.client.ssrf_guard
        try:
            record: PackageRecord | None = self.client.get_tool_by_id(name)
        except ToolNotFound:
            response_cache.invalidate_response(url)
            return None
        except RegistryError as error:
            error.tool = name
            if not error.is_outage or "record" not in (cached_response := response_cache.load_response(url) or {}):
                raise
            record = cached_response["record"]
            ssrf_guard.origin_addresses |= set(map(ip_address, cached_response["origins"]))
            log_warning(f"The registry is unavailable. Using the cached record of {name!r}: {error}")
        else:
            response_cache.store_response(url, {"record": record, "origins": [*map(str, ssrf_guard.origin_addresses)]})
        return record

    def _download_code(self, link: str) -> Path:
        if static_match := STATIC_LINK_PATTERN.fullmatch(link):
            link = f"{self.client.build_url(link)}#sha256={static_match[1]}"
        elif not is_url(link):
            raise SetupFailure(
                f"`tool_source_code_link` in a record at {self.client.redacted_url} must be an http(s) URL. "
                "A registry record cannot refer to a local file."
            )
        return download.download_package(link, self.client.ssrf_guard, is_user_specified=False)
