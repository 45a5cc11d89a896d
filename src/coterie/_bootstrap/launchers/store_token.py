"""Gives all ranks a new token through torch's store, in which only public keys are in the clear.

A rank queues its public key. Rank 0 answers with its own, and the token wrapped for that key. A
store can outlive a restart, but what is left in it is of keys that no process has any more.
"""

from __future__ import annotations

import secrets
import time
from typing import Any

from coterie._errors import DeadlineError
from coterie._native import tls
from coterie._system.waiting import wait_until

_COUNT = "coterie/public keys"
_KEY_BYTES = 32
_PAUSE = 0.005


class TokenGiver:
    """Rank 0's side."""

    def __init__(self, store: Any) -> None:
        self._store, self._pair = store, tls.KeyPair()
        self._secret = secrets.token_bytes(_KEY_BYTES)
        self._seen = 0
        self._awaited: list[str] = []
        self.token = self._secret.hex()

    def answer(self) -> None:
        """To be called again and again, until all ranks have joined."""
        count = self._store.add(_COUNT, 0)
        self._awaited += [f"{_COUNT}/{number + 1}" for number in range(self._seen, count)]
        self._seen = count
        for place in [each for each in self._awaited if self._store.check([each])]:
            self._awaited.remove(place)
            theirs = self._store.get(place)
            answer = self._pair.public_key() + self._pair.wrap(self._secret, theirs)
            self._store.set(_answer_to(theirs), answer)


def ask_for_token(store: Any, timeout: float) -> str:
    pair = tls.KeyPair()
    store.set(f"{_COUNT}/{store.add(_COUNT, 1)}", pair.public_key())
    place, deadline = _answer_to(pair.public_key()), time.monotonic() + timeout
    if not wait_until(lambda: store.check([place]), lambda s: time.sleep(min(s, _PAUSE)), deadline):
        raise DeadlineError(
            f"rank 0 had not answered in the store of torch.distributed after {timeout:g} s. "
            "Check that it was started, and that COTERIE_TOKEN is set on all ranks or on none.",
            [0],
        )
    answer = store.get(place)
    return pair.unwrap(answer[_KEY_BYTES:], answer[:_KEY_BYTES]).hex()


def _answer_to(public_key: bytes) -> str:
    return f"coterie/token for {public_key.hex()}"
