"""What a job asks of the network: a transport, and whether data may cross it in the clear."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from coterie._arrays import checks
from coterie._system import settings
from coterie._system.log import logger

TRANSPORTS = ("auto", "shm", "tcp", "verbs")
HOW_TO_TRUST = "If the network is private, set COTERIE_TRUST_NETWORK=1, or pass trust_network=True"

_warnings = itertools.count()
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class NetworkOptions(NamedTuple):
    transport: str = "auto"
    is_trusted: bool = False

    @classmethod
    def chosen(cls, transport: object = None, trust_network: object = None) -> NetworkOptions:
        """From the arguments of `init`, or where one is None from its setting."""
        name = "COTERIE_TRANSPORT" if transport is None else "transport"
        if transport is None:
            transport = settings.get("COTERIE_TRANSPORT", "auto").lower()
        if transport not in TRANSPORTS:
            raise ValueError(f"{name} is {transport!r}; use one of {', '.join(TRANSPORTS)}")
        said = (
            _trust_setting()
            if trust_network is None
            else checks.flag(trust_network, "trust_network")
        )
        if transport == "verbs" and said is False:
            other = "COTERIE_TRUST_NETWORK" if trust_network is None else "trust_network"
            raise ValueError(f"{name} is 'verbs', but {other} says no: RDMA can't be encrypted")
        return cls(transport, said or transport == "verbs")


def _trust_setting() -> bool | None:
    if not (text := settings.get("COTERIE_TRUST_NETWORK")):
        return None
    if text.lower() not in _YES + _NO:
        raise ValueError(f"COTERIE_TRUST_NETWORK must be 1 or 0, not {text!r}")
    return text.lower() in _YES


def warn_of_unused(what: str) -> None:
    """Once in a process, for RDMA or NCCL."""
    if next(_warnings):
        return
    words = "this job could use %s between its hosts, but that can't be encrypted. %s."
    logger().warning(words, what, HOW_TO_TRUST)
