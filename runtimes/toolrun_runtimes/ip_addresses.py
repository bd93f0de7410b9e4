"""Classification of IP addresses as public or non-public."""

from ipaddress import IPv4Address, IPv6Address, ip_network

IPAddress = IPv4Address | IPv6Address

_GLOBAL_UNICAST = ip_network("2000::/3")
# `is_global` is true for these on some supported Python versions. They are tunnel prefixes, which embed another
# address, and special-purpose blocks.
_RESERVED_NETWORKS = [
    ip_network(block) for block in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
]


def is_public_address(address: IPAddress) -> bool:
    """Return whether `address` is a unicast address on the public internet."""
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _RESERVED_NETWORKS)
