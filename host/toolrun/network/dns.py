"""A DNS responder for clients that ignore the proxy environment variables.

`connect` takes an address, not a hostname. Each granted hostname therefore resolves to a synthetic address, which the
proxy maps back to the hostname when the tool connects. No query is forwarded to a real DNS server.
"""

import struct
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network

from toolrun.network.rules import parse_host
from toolrun_runtimes.ip_addresses import IPAddress

# This range is reserved for benchmarking, so it is never a real destination.
_SYNTHETIC_NETWORK = IPv4Network("198.18.0.0/16")
_HEADER = struct.Struct(">6H")
# QR (response), AA (authoritative), RD and RA (recursion desired and available).
_RESPONSE_FLAGS = 0x8580
_NXDOMAIN = 3
_TYPE_A = 1


class SyntheticAddressTable:
    """The two-way mapping between hostnames and synthetic addresses for one worker."""

    def __init__(self) -> None:
        self._addresses_by_name: dict[str, IPv4Address] = {"localhost": IPv4Address("127.0.0.1")}
        self.names_by_address: dict[IPAddress | str, str] = {}

    def allocate_address(self, name: str) -> IPv4Address | None:
        """Return the address of `name`, allocated on first use. Return None if the range is exhausted."""
        if name not in self._addresses_by_name and len(self._addresses_by_name) < _SYNTHETIC_NETWORK.num_addresses - 1:
            address = self._addresses_by_name[name] = _SYNTHETIC_NETWORK[len(self._addresses_by_name)]
            self.names_by_address[address] = name
        return self._addresses_by_name.get(name)


def build_response(query: bytes, resolve_name: Callable[[str], IPv4Address | None]) -> bytes:
    """Return the response to one DNS query. Raise `ValueError` if `query` is malformed."""
    labels, offset = [], _HEADER.size
    while 0 < (label_length := int.from_bytes(query[offset : offset + 1])) < 64:
        labels.append(query[offset + 1 : offset + 1 + label_length].decode("ascii"))
        offset += 1 + label_length
    question = query[_HEADER.size : offset + 5]
    if label_length or len(query) < offset + 5:
        raise ValueError("malformed DNS query")
    try:
        name = parse_host(".".join(labels))
    except ValueError:
        name = ""
    address = resolve_name(name) if isinstance(name, str) and name and not name.endswith(".arpa") else None
    answer_record = b""
    if address and int.from_bytes(question[-4:-2]) == _TYPE_A:
        # Fields: a pointer to the question's name, type, class (IN), TTL in seconds, data length, address.
        answer_record = struct.pack(">HHHIH", 0xC000 | _HEADER.size, _TYPE_A, 1, 3600, 4) + address.packed
    flags = _RESPONSE_FLAGS if address else _RESPONSE_FLAGS | _NXDOMAIN
    return _HEADER.pack(int.from_bytes(query[:2]), flags, 1, bool(answer_record), 0, 0) + question + answer_record
