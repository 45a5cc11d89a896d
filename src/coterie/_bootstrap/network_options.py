"""What a job asks of the network: a transport, and whether data may cross it in the clear."""

from __future__ import annotations

import functools
from typing import NamedTuple

from coterie._arrays import checks
from coterie._system import settings
from coterie._system.log import logger

TRANSPORTS = ("auto", "shm", "tcp", "verbs")
HOW_TO_TRUST = "If the network is private, set COTERIE_TRUST_NETWORK=1, or pass trust_network=True"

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
        if trust_network is None:
            return cls(transport, _trust_setting() or transport == "verbs")
        is_trusted = checks.flag(trust_network, "trust_network")
        if transport == "verbs" and not is_trusted:
            raise ValueError(
                f"{name} is 'verbs', but trust_network is False: RDMA can't be encrypted"
            )
        return cls(transport, is_trusted)


def _trust_setting() -> bool:
    text = settings.get("COTERIE_TRUST_NETWORK", "0")
    if text.lower() not in _YES + _NO:
        raise ValueError(f"COTERIE_TRUST_NETWORK must be 1 or 0, not {text!r}")
    return text.lower() in _YES


@functools.cache
def warn_of_unused(what: str) -> None:
    """Once in a process, for RDMA or NCCL."""
    words = "this job could use %s between its hosts, but that can't be encrypted. %s."
    logger().warning(words, what, HOW_TO_TRUST)
