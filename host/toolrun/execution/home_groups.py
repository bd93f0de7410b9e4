"""Divides a tool group whose files already have data in separate homes, because homes are never merged."""

from toolrun.supervisor.homes import HomeSettings, HomeStore
from toolrun_runtimes.base import ToolGroup
from toolrun_runtimes.formatting import log_warning_once


def split_by_home(tool_group: ToolGroup, settings: HomeSettings) -> dict[str, ToolGroup]:
    """Map each tool to the part of `tool_group` that has its HOME. Return an empty mapping if one HOME serves all.

    Raises:
        OSError: The homes directory cannot be read.
    """
    locations = tool_group.get_tool_locations()
    if len(set(locations.values())) == 1:
        return {}
    store = HomeStore(settings)
    homes = {location: store.find_used_home(location) for location in dict.fromkeys(locations.values())}
    used_homes = sorted({home for home in homes.values() if home})
    if len(used_homes) < 2:
        return {}
    # A file without a HOME joins a file with which it shares a variable, or else the first file that has one.
    for group in (*tool_group.get_tool_scope_groups(), tool_group):
        peers = [locations[name] for name in group.tool_names if name in locations]
        peer_home = next(filter(None, map(homes.get, peers)), None)
        homes.update({location: homes[location] or peer_home for location in peers})
    log_warning_once(
        f"Tools that would share a worker have data in separate HOME directories: {', '.join(used_homes)}. They run in "
        "separate workers, so they share no variables. To give them one worker, move the data into one directory."
    )
    parts = [
        tool_group.select_tools([name for name, location in locations.items() if homes[location] == home])
        for home in used_homes
    ]
    return {name: part for part in parts for name in part.tool_names}
