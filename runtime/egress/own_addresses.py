"""Asks the kernel whether an address is this host's. No packet is sent."""

import socket
import struct

from runtime.egress.addresses import Address, destination

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST = 24, 26, 1, 1
_LOCAL_BROADCAST_ANYCAST = (2, 3, 4)
# A netlink header, then a route's family, prefix length and type.
_MESSAGE = struct.Struct("IHH8xBB5xB4x")
_ATTRIBUTE = struct.Struct("HH")


def is_own(address: Address) -> bool:
    """As `ip route get` would say. Raises OSError if that cannot be known."""
    return any(map(_is_routed_here, {address, destination(address)}))


def _is_routed_here(address: Address) -> bool:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    wanted = _ATTRIBUTE.pack(_ATTRIBUTE.size + len(address.packed), _RTA_DST) + address.packed
    size = _MESSAGE.size + len(wanted)
    head = _MESSAGE.pack(size, _RTM_GETROUTE, _NLM_F_REQUEST, family, address.max_prefixlen, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(head + wanted)
        _, kind, *_, route_type = _MESSAGE.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    # Any other answer says that there is no route.
    return kind == _RTM_NEWROUTE and route_type in _LOCAL_BROADCAST_ANYCAST
