"""The network interface for gloo, which carries the ranks' messages between hosts, beside NCCL's tensors.

Gloo listens on the address of the host's name. Debian and Ubuntu make that 127.0.1.1, which no other node can reach.
"""

import os
import socket
from pathlib import Path

import psutil

from ..errors import UserError

VARIABLE = "GLOO_SOCKET_IFNAME"
ROUTES = Path("/proc/net/route")


def choose_gloo_interface() -> None:
    """Only on several nodes, and only where gloo's own choice would fail."""
    ranks, master = os.environ.get("WORLD_SIZE"), os.environ.get("MASTER_ADDR", "localhost")
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE", ranks) == ranks or master == "localhost" or is_loopback(master)
    if on_one_host or VARIABLE in os.environ or not is_loopback(own_address()):
        return
    # On the first node, the master's name is its own, and leads to the loopback again.
    if not (interface := interface_towards(master) or default_interface()):
        raise UserError(
            f"this host's name resolves to no address that other nodes can reach: set {VARIABLE} on every node to the "
            f"network interface that joins them, such as {VARIABLE}=eth0"
        )
    os.environ[VARIABLE] = interface


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def own_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return "127.0.0.1"  # as gloo then assumes


def source_address(host: str) -> str | None:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # which only looks up the route, and sends nothing
            return probe.getsockname()[0]
    except OSError:
        return None


def interface_towards(host: str) -> str | None:
    source = source_address(host)
    if source is None or is_loopback(source):
        return None
    return next((name for name, each in psutil.net_if_addrs().items() if source in (a.address for a in each)), None)


def default_interface() -> str | None:
    routes = (line.split() for line in ROUTES.read_text().splitlines())
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)
