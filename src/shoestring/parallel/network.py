"""Which of this machine's interfaces the workers talk on."""

import ipaddress
import socket

import psutil

from shoestring.errors import UserError

_ANY_PORT = 9


def check_interface(interface: str | None) -> None:
    if interface and interface not in psutil.net_if_addrs():
        raise UserError(f"This machine has no interface {interface}. It has {', '.join(psutil.net_if_addrs())}.")


def address_toward(host: str) -> str:
    """The address that this machine sends to `host` from. Connecting a datagram socket only looks up the route."""
    for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError:  # such as an IPv6 address on a network without IPv6
            continue
    raise UserError(f"This machine has no route to {host}.")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
