"""Graph traversal. It is iterative, because untrusted files determine the depth of the graph."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def find_reachable_nodes[Node: Hashable](
    start_nodes: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]
) -> list[Node]:
    """Return `start_nodes` and every node reachable from them, in breadth-first order and without duplicates."""
    reachable_nodes = list(dict.fromkeys(start_nodes))
    visited_nodes = set(reachable_nodes)
    for node in reachable_nodes:
        for neighbor in get_neighbors(node):
            if neighbor not in visited_nodes:
                visited_nodes.add(neighbor)
                reachable_nodes.append(neighbor)
    return reachable_nodes


def find_connected_components[Node: Hashable](
    nodes: list[Node], get_keys: Callable[[Node], Iterable[Hashable]]
) -> list[list[Node]]:
    """Partition `nodes` so that any two with a common key are in the same list. The order of `nodes` is preserved."""
    keys_by_node = {node: list(get_keys(node)) for node in nodes}
    unvisited_nodes_by_key: dict[Hashable, list[Node]] = defaultdict(list)
    for node, keys in keys_by_node.items():
        for key in keys:
            unvisited_nodes_by_key[key].append(node)

    def get_neighbors(node: Node) -> list[Node]:
        return [neighbor for key in keys_by_node[node] for neighbor in unvisited_nodes_by_key.pop(key, ())]

    first_nodes: dict[Node, Node] = {}
    components: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if node not in first_nodes:
            first_nodes.update(dict.fromkeys(find_reachable_nodes([node], get_neighbors), node))
        components[first_nodes[node]].append(node)
    return list(components.values())
