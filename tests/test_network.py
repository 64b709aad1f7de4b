import os
import socket

import psutil
import pytest

from ds_train import distributed
from ds_train.distributed.interfaces import interface_for
from tests.support.processes import run


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("ib", "ib0"),
        ("bond,eth1,ib", "eth10"),
        ("=eth1", "eth1"),
        ("^docker,lo", "eth10"),
        ("^=docker0,eth10", "eth1"),
        ("^docker,eth,ib", "lo"),
        ("=eth", None),
    ],
)
def test_nccls_rule(rule, expected):
    assert interface_for(rule, ["docker0", "eth10", "eth1", "ib0", "lo"]) == expected


def addresses_that_gloo_listens_on():
    distributed.initialize("gloo")
    listening = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    return {each.laddr.ip for each in listening if each.laddr.port != int(os.environ["MASTER_PORT"])}


def test_gloo_follows_nccls_interface_unless_it_has_its_own():
    addresses = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                addresses[name] = entry.address
    others = [name for name in addresses if name != "lo" and psutil.net_if_stats()[name].isup]
    if not others:
        pytest.skip("this machine has no interface but loopback")

    # One of the two is not the address of the host's name, which gloo would take.
    for name in ("lo", others[0]):
        env = {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": ""}
        assert run(addresses_that_gloo_listens_on, ranks=2, env=env).value == {addresses[name]}
    env = {"NCCL_SOCKET_IFNAME": others[0], "GLOO_SOCKET_IFNAME": "lo"}
    assert run(addresses_that_gloo_listens_on, ranks=2, env=env).value == {addresses["lo"]}
