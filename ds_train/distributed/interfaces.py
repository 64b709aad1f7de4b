"""Chooses the network interface for gloo, which by itself takes the address of the host's name.

On many clusters that is a slow network. On stock Ubuntu it is 127.0.1.1, which no other host can reach.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from ds_train.utils.launcher import Placement, master_address

_ANY_PORT = 9
_THIS_HOST = ("127.0.0.1", "localhost")  # a job on one machine needs no look-up


def let_gloo_follow_nccl() -> None:
    """Set GLOO_SOCKET_IFNAME, if it is unset, to the network interface that NCCL_SOCKET_IFNAME names."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME")
    if not rule or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    interface = interface_for(rule, usable_interfaces())
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def keep_gloo_off_loopback(store: dist.Store, placement: Placement) -> None:
    """Set GLOO_SOCKET_IFNAME, if it is unset and gloo would take loopback, to the interface that joins the hosts.

    That is the one through which this host reaches rank 0's, and on rank 0's host the one that reaches another. All
    ranks must call it.
    """
    if placement.world_size == 1:
        return
    master, _ = master_address()
    own = "" if master in _THIS_HOST else _address_towards(master)
    store.set(f"address/{placement.rank}", own)
    if not own:
        others = store.multi_get([f"address/{rank}" for rank in range(placement.world_size)])
        own = next((_address_towards(address.decode()) for address in others if address), "")
    if not own or os.environ.get("GLOO_SOCKET_IFNAME") or _address_towards(socket.gethostname()):
        return
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def _address_towards(host: str) -> str:
    """Return this machine's address on the route to a host, or "" if that is loopback or there is no route."""
    try:
        family, kind, _, _, destination = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(destination)  # this sends nothing, and only looks the route up
            address = probe.getsockname()[0]
    except OSError:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def interface_for(rule: str, interfaces: list[str]) -> str | None:
    """Return the first network interface that a value of NCCL_SOCKET_IFNAME allows, or None.

    The value lists prefixes, or exact names after `=`. A leading `^` excludes them.
    """
    excludes = rule.startswith("^")
    rule = rule.removeprefix("^")
    is_exact = rule.startswith("=")
    entries = [entry.strip() for entry in rule.removeprefix("=").split(",") if entry.strip()]

    matching = []
    for entry in entries:
        matching += [name for name in interfaces if name == entry or (not is_exact and name.startswith(entry))]
    allowed = matching
    if excludes:
        allowed = [name for name in interfaces if name not in matching]
    return next(iter(allowed), None)


def usable_interfaces() -> list[str]:
    """Return the network interfaces that are up and have an address, with loopback last."""
    stats = psutil.net_if_stats()
    names = []
    for name, addresses in psutil.net_if_addrs().items():
        is_up = name in stats and stats[name].isup
        if is_up and any(_can_be_reached(address.family, address.address) for address in addresses):
            names.append(name)
    return sorted(names, key=lambda name: name == "lo")


def _can_be_reached(family: int, address: str) -> bool:
    """Return whether an address is an IP address, other than a link-local IPv6 one."""
    is_link_local = address.startswith("fe80")
    return family in (socket.AF_INET, socket.AF_INET6) and not is_link_local
