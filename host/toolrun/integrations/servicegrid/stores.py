"""In-memory stores of an organization's tools and actions.

The stores are only a catalog. They do not control which tools can be called.
"""

from collections.abc import Mapping
from typing import Any, Self

import msgspec


class _Record(msgspec.Struct):
    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Create a record from a mapping.

        Args:
            data: The values, by field name. Unknown keys are ignored, and missing fields get their defaults.

        Returns:
            The new record.
        """
        return cls(**{name: data[name] for name in cls.__struct_fields__ if name in data})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a dict."""
        return msgspec.structs.asdict(self)


class AgentAllowedTool(_Record):
    """An organization's record of a tool.

    Attributes:
        tool_id: The tool's ID in the registry, and the key in `AgentAllowedToolStore`.
        tool_metadata: Arbitrary metadata.
        tool_search_description: A description of the tool.
        tool_tags: Search keywords.
        tool_type: The tool's category.
        tool_man_page_doc: The tool's documentation.
        tool_api_spec: The specification of the tool's interface.
        tool_custom_actions_dsl_map: Workflow definitions, which are stored but not interpreted.
        default_tool_usage_credentials: Credentials, which are stored but not passed to the tool.
        derived_from: The origin of this record.
        mapping_org_id: The ID of the organization.
    """

    tool_id: str = ""
    tool_metadata: dict[str, Any] = {}
    tool_search_description: str = ""
    tool_tags: list[str] = []
    tool_type: str = ""
    tool_man_page_doc: str = ""
    tool_api_spec: dict[str, Any] = {}
    tool_custom_actions_dsl_map: dict[str, Any] = {}
    default_tool_usage_credentials: dict[str, Any] = {}
    derived_from: str = ""
    mapping_org_id: str = ""

    def __repr__(self) -> str:
        # The default `repr` would include `default_tool_usage_credentials`.
        return f"<AgentAllowedTool {self.tool_id!r} of {self.mapping_org_id!r}>"


class AgentAllowedToolAction(_Record):
    """An organization's record of an action, which is a named group of tools.

    Attributes:
        action_type: The name of the action. With `mapping_org_id`, it is the key in `AgentAllowedToolActionStore`.
        mapped_tool_ids: The IDs of its tools.
        action_tags: Search keywords.
        action_metadata: Arbitrary metadata.
        action_search_description: A description of the action.
        action_dsl: A workflow definition, which is stored but not interpreted.
        derived_from: The origin of this record.
        mapping_org_id: The ID of the organization.
    """

    action_type: str = ""
    mapped_tool_ids: list[str] = []
    action_tags: list[str] = []
    action_metadata: dict[str, Any] = {}
    action_search_description: str = ""
    action_dsl: dict[str, Any] = {}
    derived_from: str = ""
    mapping_org_id: str = ""


class _RecordStore[RecordT: _Record]:
    """A collection of records, keyed by the values of their `_key_fields`."""

    _key_fields: tuple[str, ...]

    def __init__(self) -> None:
        self._records: dict[tuple[str, ...], RecordT] = {}

    def create(self, item: RecordT) -> bool:
        """Add a record.

        Args:
            item: The record.

        Returns:
            False if a record with the same key exists, otherwise True.
        """
        key = tuple(getattr(item, name) for name in self._key_fields)
        if key in self._records:
            return False
        self._records[key] = item
        return True

    def list_all(self) -> list[RecordT]:
        """Return all records."""
        return list(self._records.values())

    def _update_record(self, key: tuple[str, ...], updates: Mapping[str, Any]) -> bool:
        new_key = tuple(updates.get(name, value) for name, value in zip(self._key_fields, key, strict=True))
        if key not in self._records or (new_key != key and new_key in self._records):
            return False
        record = self._records[key]
        for name in updates.keys() & set(record.__struct_fields__):
            setattr(record, name, updates[name])
        if new_key != key:
            self._records[new_key] = self._records.pop(key)
        return True


class AgentAllowedToolStore(_RecordStore[AgentAllowedTool]):
    """An in-memory store of `AgentAllowedTool` records, keyed by `tool_id`."""

    _key_fields = ("tool_id",)

    def get(self, tool_id: str) -> AgentAllowedTool | None:
        """Look up a record.

        Args:
            tool_id: The tool ID.

        Returns:
            The record, or None if it does not exist.
        """
        return self._records.get((tool_id,))

    def update(self, tool_id: str, updates: Mapping[str, Any]) -> bool:
        """Modify a record in place.

        Args:
            tool_id: The tool ID.
            updates: The new values, by field name. Unknown fields are ignored.

        Returns:
            False if the record does not exist or another record has the new key, otherwise True.
        """
        return self._update_record((tool_id,), updates)

    def delete(self, tool_id: str) -> bool:
        """Remove a record.

        Args:
            tool_id: The tool ID.

        Returns:
            Whether the record existed.
        """
        return self._records.pop((tool_id,), None) is not None


class AgentAllowedToolActionStore(_RecordStore[AgentAllowedToolAction]):
    """An in-memory store of `AgentAllowedToolAction` records, keyed by `action_type` and `mapping_org_id`."""

    _key_fields = ("action_type", "mapping_org_id")

    def get(self, action_type: str, mapping_org_id: str) -> AgentAllowedToolAction | None:
        """Look up a record.

        Args:
            action_type: The name of the action.
            mapping_org_id: The ID of the organization.

        Returns:
            The record, or None if it does not exist.
        """
        return self._records.get((action_type, mapping_org_id))

    def update(self, action_type: str, mapping_org_id: str, updates: Mapping[str, Any]) -> bool:
        """Modify a record in place.

        Args:
            action_type: The name of the action.
            mapping_org_id: The ID of the organization.
            updates: The new values, by field name. Unknown fields are ignored.

        Returns:
            False if the record does not exist or another record has the new key, otherwise True.
        """
        return self._update_record((action_type, mapping_org_id), updates)

    def delete(self, action_type: str, mapping_org_id: str) -> bool:
        """Remove a record.

        Args:
            action_type: The name of the action.
            mapping_org_id: The ID of the organization.

        Returns:
            Whether the record existed.
        """
        return self._records.pop((action_type, mapping_org_id), None) is not None
