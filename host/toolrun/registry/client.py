"""A client for the Tools Registry REST API. Fetching and listing also work on a static file server."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

from toolrun.errors import ToolNotFound
from toolrun.registry import INDEX_FILENAME
from toolrun.registry.errors import RegistryError, translate_setup_errors
from toolrun_runtimes.file_io import StrPath
from toolrun_runtimes.packages import http_client
from toolrun_runtimes.packages.http_client import SsrfGuard
from toolrun_runtimes.packages.spec_file import (
    MAX_RECORD_BYTES,
    PackageRecord,
    extract_secrets,
    is_tool_id,
    validate_record,
)
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import from_json, to_json

MAX_LISTING_BYTES = 128 << 20


class ToolsRegistrySDK:
    """A client for one registry. A read request is attempted up to three times, and a write request once.

    A *record* is the dict that describes a package, with the keys of its `spec.json`.

    Args:
        base_url: The registry's http or https URL. It may contain credentials.
        timeout: The maximum number of seconds to wait for a connection or for more data.

    Attributes:
        redacted_url: `base_url` without the user name, password and query, for use in messages.

    Raises:
        SetupError: `base_url` is invalid.
    """

    def __init__(self, base_url: str, *, timeout: float = 10) -> None:
        with translate_setup_errors():
            self.redacted_url = http_client.redact_url(base_url).rstrip("/")
        self._base_url = urlsplit(base_url)
        self._timeout = timeout
        self.ssrf_guard = SsrfGuard()

    def build_url(self, route: str) -> str:
        """Return the URL of `route`, including the credentials and query of the base URL."""
        return self._base_url._replace(path=f"{self._base_url.path.rstrip('/')}/{route}", fragment="").geturl()

    def get_tool_by_id(self, tool_id: str) -> PackageRecord:
        """Fetch one record.

        Args:
            tool_id: The ID of the tool.

        Returns:
            The tool's record.

        Raises:
            ToolNotFound: The registry has no tool with this ID.
            SetupError: The request failed, or the response is invalid.
        """
        with self._use_tool_route(tool_id) as route:
            record = self._send_request("GET", route, max_bytes=MAX_RECORD_BYTES, retry=True)
            if not isinstance(record, dict) or record.get("tool_id") != tool_id:
                raise http_client.HttpFailure(f"{self.redacted_url} did not return the record of {tool_id!r}")
            return record

    def list_all_tools(self) -> list[PackageRecord]:
        """Fetch all records, from the query route or from the index of a static registry.

        Returns:
            The record of each tool.

        Raises:
            SetupError: The request failed, or the response is invalid.
        """
        try:
            return self.execute_query({})
        except RegistryError as error:
            # A static file server rejects a POST with one of these statuses.
            if error.status not in (403, 404, 405, 501):
                raise
        return self._fetch_records("GET", INDEX_FILENAME, None)

    def execute_query(self, query: Mapping[str, Any]) -> list[PackageRecord]:
        """Fetch the records that match a filter.

        Args:
            query: A MongoDB filter document.

        Returns:
            The matching records.

        Raises:
            SetupError: The request failed, or the response is invalid.
        """
        return self._fetch_records("POST", "tools/query/generic", to_json(query))

    def search_by_tags(self, tags: Iterable[str]) -> list[PackageRecord]:
        """Fetch the records that have at least one of `tags`.

        Args:
            tags: The tags to search for. A string is treated as one tag.

        Returns:
            The matching records.

        Raises:
            ValueError: `tags` is empty.
            SetupError: The request failed, or the response is invalid.
        """
        if not (tags := [tags] if isinstance(tags, str) else list(tags)):
            raise ValueError("`tags` must contain at least one tag")
        return self.execute_query({"tool_tags": {"$in": tags}})

    def search_advanced(
        self,
        tags: Iterable[str] | None = None,
        tool_type: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[PackageRecord]:
        """Fetch the records that meet all the specified conditions.

        Args:
            tags: The record must have at least one of these tags.
            tool_type: The required value of `tool_type`.
            description: A case-insensitive substring of `tool_search_description`.
            metadata: The required values of keys in `tool_metadata`.

        Returns:
            The matching records.

        Raises:
            SetupError: The request failed, or the response is invalid.
        """
        query: dict[str, Any] = {f"tool_metadata.{name}": value for name, value in (metadata or {}).items()}
        if tags:
            query["tool_tags"] = {"$in": [tags] if isinstance(tags, str) else list(tags)}
        if tool_type:
            query["tool_type"] = tool_type
        if description:
            query["tool_search_description"] = {"$regex": re.escape(description), "$options": "i"}
        return self.execute_query(query)

    def create_tool(self, tool_data: PackageRecord | StrPath) -> Any:
        """Add a tool to the registry.

        Args:
            tool_data: The path of a package directory or archive to upload, or a record whose code is hosted at its
                `tool_source_code_link`.

        Returns:
            The registry's JSON response to the upload, which includes `tool_id`.

        Raises:
            SetupError: The package or record is invalid, or the registry rejected it or is unreachable.
        """
        # Imported here for start-up time: a client that only fetches tools does not need it.
        from toolrun.registry import packing

        with translate_setup_errors():
            if not isinstance(tool_data, dict):
                contents = packing.collect_bundle_contents(Path(tool_data))
            else:
                contents = packing.BundleContents(validate_record(tool_data, "the record"), {})
            with packing.create_temporary_bundle(contents) as bundle:
                response = self._upload_bundle(bundle, contents.record)
        # The upload route overwrites the link with that of the uploaded archive, so restore the record's own link.
        if link := contents.record["tool_source_code_link"]:
            self.update_tool(contents.record["tool_id"], {"tool_source_code_link": link})
        return response

    def update_tool(self, tool_id: str, update_data: PackageRecord) -> Any:
        """Change fields of a record.

        Args:
            tool_id: The ID of the tool.
            update_data: The fields to set.

        Returns:
            The registry's JSON response.

        Raises:
            ToolNotFound: The registry has no tool with this ID.
            SetupError: The request failed, or the response is invalid.
        """
        with self._use_tool_route(tool_id) as route:
            return self._send_request("PUT", route, to_json(update_data), secrets=extract_secrets(update_data))

    def delete_tool(self, tool_id: str) -> Any:
        """Remove a tool from the registry.

        Args:
            tool_id: The ID of the tool.

        Returns:
            The registry's JSON response.

        Raises:
            ToolNotFound: The registry has no tool with this ID.
            SetupError: The request failed, or the response is invalid.
        """
        with self._use_tool_route(tool_id) as route:
            return self._send_request("DELETE", route)

    def build_not_found_error(self, tool_id: str) -> ToolNotFound:
        """Return the error for a `tool_id` that this registry does not have."""
        return ToolNotFound(f"The registry {self.redacted_url} has no tool {tool_id!r}.", tool=tool_id)

    @contextmanager
    def _use_tool_route(self, tool_id: str) -> Iterator[str]:
        """Yield the route of `tool_id`. Raise `ToolNotFound` for an invalid ID, or for a 404 in the `with` block."""
        try:
            if is_tool_id(tool_id):
                with translate_setup_errors():
                    yield f"tools/{quote(tool_id)}"
                return
        except RegistryError as error:
            if error.status != 404:
                raise
        raise self.build_not_found_error(tool_id)

    def _fetch_records(self, method: str, route: str, body: bytes | None) -> list[PackageRecord]:
        with translate_setup_errors():
            records = self._send_request(method, route, body, max_bytes=MAX_LISTING_BYTES, retry=True)
            if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
                raise http_client.HttpFailure(f"{self.redacted_url}/{route} did not return a list of records")
            return records

    def _upload_bundle(self, bundle: IO[bytes], record: PackageRecord) -> Any:
        boundary = os.urandom(16).hex()
        multipart_prefix = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="agent-tool.zip"\r\n'
            "Content-Type: application/zip\r\n\r\n"
        ).encode()
        multipart_suffix = f"\r\n--{boundary}--\r\n".encode()
        headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(len(multipart_prefix) + os.fstat(bundle.fileno()).st_size + len(multipart_suffix)),
        }
        body = chain([multipart_prefix], iter(lambda: bundle.read(1 << 20), b""), [multipart_suffix])
        try:
            # The timeout is longer because the registry copies the archive to its storage before it responds.
            response = self._send_request(
                "POST", "tools/upload", body, headers, secrets=extract_secrets(record), timeout_multiplier=12
            )
        except http_client.HttpFailure as error:
            if error.status in (405, 501):
                suggestion = (
                    "A static registry does not accept uploads. Add the package with `toolrun pack --into DIR`."
                )
                raise http_client.HttpFailure(f"{error}. {suggestion}", error.status) from None
            if error.status != 500:
                raise
            suggestion = f"If the registry already has {record['tool_id']!r}, change `tool_id`."
            raise http_client.HttpFailure(f"{error}. {suggestion}", 500) from None
        if not isinstance(response, dict) or response.get("tool_id") != record["tool_id"]:
            raise http_client.HttpFailure(f"{self.redacted_url} did not confirm the upload of {record['tool_id']!r}")
        return response

    def _send_request(
        self,
        method: str,
        route: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        max_bytes: int = 1 << 20,
        retry: bool = False,
        secrets: list[str] | None = None,
        timeout_multiplier: int = 1,
    ) -> Any:
        """Send a request and return the decoded JSON response.

        The registry's error message may quote credentials from `body`. It is included in the exception only if the
        caller passes `secrets`, the strings to redact from it.
        """
        url, timeout = self.build_url(route), self._timeout * timeout_multiplier
        headers = headers or ({"Content-Type": "application/json"} if body else {})
        try:
            response = http_client.send_request(
                method, url, timeout=timeout, headers=headers, body=body, retry=retry, ssrf_guard=self.ssrf_guard
            )
            return from_json(b"".join(http_client.iter_response_chunks(response, url, max_bytes, 6 * timeout)))
        except SerializationError:
            raise http_client.HttpFailure(
                f"{http_client.redact_url(url)} did not return JSON. Check the registry URL."
            ) from None
        except http_client.HttpFailure as error:
            if secrets is None or not (server_message := _parse_error_message(error.body)):
                raise
            for secret in filter(None, [*secrets, unquote(self._base_url.password or ""), self._base_url.query]):
                server_message = server_message.replace(secret, "***")
            raise http_client.HttpFailure(f"{error}: {server_message!r:.300}", error.status) from None


def _parse_error_message(body: bytes) -> str:
    try:
        return str(from_json(body)["error"])
    except SerializationError, LookupError, TypeError:
        return ""
