"""Gloo's interface on several nodes, on a pretended network."""

import os
from types import SimpleNamespace

import pytest

from onward.errors import UserError
from onward.runtime import network

TWO_NODES = {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "node1"}
INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "ib0": "198.51.100.7"}


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    def chosen(environment, own, source, routes="ib0 006433C6\neth0 00000000"):
        monkeypatch.setattr(os, "environ", dict(environment))
        monkeypatch.setattr(network, "own_address", lambda: own)
        monkeypatch.setattr(network, "source_address", lambda _: source)
        addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
        monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: addresses)
        monkeypatch.setattr(network, "ROUTES", tmp_path / "route")
        network.ROUTES.write_text(f"Iface Destination\n{routes}")
        network.choose_gloo_interface()
        return os.environ.get(network.VARIABLE)

    return chosen


@pytest.mark.parametrize(
    ("environment", "own", "source", "interface"),
    [
        (TWO_NODES, "127.0.1.1", "198.51.100.7", "ib0"),
        (TWO_NODES, "127.0.1.1", "127.0.0.1", "eth0"),
        (TWO_NODES, "192.0.2.7", "198.51.100.7", None),
        (TWO_NODES | {network.VARIABLE: "mine"}, "127.0.1.1", "198.51.100.7", "mine"),
        (TWO_NODES | {"LOCAL_WORLD_SIZE": "8"}, "127.0.1.1", "198.51.100.7", None),
        (TWO_NODES | {"MASTER_ADDR": "127.0.0.1"}, "127.0.1.1", "127.0.0.1", None),
        ({}, "127.0.1.1", None, None),
    ],
)
def test_gloo_gets_an_interface_only_where_it_would_listen_on_the_loopback(chosen, environment, own, source, interface):
    assert chosen(environment, own, source) == interface


def test_without_a_route_the_variable_is_named(chosen):
    with pytest.raises(UserError, match="set GLOO_SOCKET_IFNAME on every node"):
        chosen(TWO_NODES, "127.0.1.1", "127.0.0.1", routes="ib0 006433C6")
