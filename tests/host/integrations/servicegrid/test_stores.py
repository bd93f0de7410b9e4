"""The stores of an organization's tools and actions."""


def test_org_tools_are_grouped_into_actions(tools):
    def create_action(*tool_ids):
        return tools.create_action("count", tool_ids, ["text"], {}, "Count words", {}, "base", "acme")

    added = [tools.add_tool_to_org(name, "base", "acme") for name in ("text-stats", "text-stats", "missing")]
    assert added == [True, False, False]
    assert [create_action("text-stats", "script"), create_action("text-stats"), create_action("text-stats")] == [
        False,
        True,
        False,
    ]
    assert tools.tool_store.get("text-stats").to_dict()["mapping_org_id"] == "acme"
    assert tools.action_store.update("count", "acme", {"action_tags": ["new"], "mapping_org_id": "other"})
    assert tools.action_store.get("count", "other").action_tags == ["new"]
    assert tools.action_store.delete("count", "other") and tools.action_store.list_all() == []
