"""Which network interface the ranks talk over."""

import os
import socket

import psutil


def let_gloo_follow_nccl() -> None:
    """Gloo otherwise takes the address of the host's name, which on many clusters is loopback, or a slow network."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME")
    if not rule or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    interface = interface_for(rule, usable_interfaces())
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def interface_for(rule: str, interfaces: list[str]) -> str | None:
    """The first that NCCL's rule allows. It lists prefixes, or after `=` names. After `^` it excludes them."""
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
    """Those that are up and have an address, with loopback last."""
    stats = psutil.net_if_stats()
    names = []
    for name, addresses in psutil.net_if_addrs().items():
        is_up = name in stats and stats[name].isup
        if is_up and any(_can_be_reached(address.family, address.address) for address in addresses):
            names.append(name)
    return sorted(names, key=lambda name: name == "lo")


def _can_be_reached(family: int, address: str) -> bool:
    is_link_local = address.startswith("fe80")
    return family in (socket.AF_INET, socket.AF_INET6) and not is_link_local
