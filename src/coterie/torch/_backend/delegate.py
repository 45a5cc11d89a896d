"""What native/torch leaves to Python: the words of errors, closing, and unusual tensors."""

from __future__ import annotations

from typing import Any

from coterie._errors import AuthError, ClosedError, CoterieError, DeadlineError
from coterie._group import Group
from coterie._system.log import logger
from coterie._system.signals import is_interruption
from coterie.torch._backend.errors import for_torch, recipe
from coterie.torch._backend.transfer import Step, Transfer


class Delegate:
    def __init__(self, group: Group) -> None:
        self.group = group

    def transfer(self, steps: list[tuple[Any, ...]]) -> Transfer:
        return Transfer(self.group, [Step(*fields) for fields in steps])

    def close(self) -> None:
        try:
            self.group.close()
        except CoterieError as error:
            raise for_torch(error) from None

    def abort(self) -> None:
        self.group.abort("its process group was aborted")

    def log(self, error: BaseException, is_in_future: bool) -> None:
        if not isinstance(error, ClosedError):
            words = (
                "failed, and its future has the error"
                if is_in_future
                else "that nobody waited for failed"
            )
            logger().warning("a call %s: %s", words, error)

    is_interruption = staticmethod(is_interruption)
    recipe = staticmethod(recipe)

    # The rest give an error for the backend to raise.

    for_torch = staticmethod(for_torch)

    def forked(self) -> BaseException:
        return for_torch(self.group._closed_error(forked=True))

    def still_under_way(self, seconds: float) -> BaseException:
        words = f"the call is still under way after this wait's timeout of {seconds:g} s"
        return for_torch(DeadlineError(words))

    def gpu_overdue(self, seconds: float) -> BaseException:
        return DeadlineError(
            f"this rank's GPU has not filled the call's outputs after {seconds:g} s"
        )

    def overtaken(self) -> BaseException:
        return CoterieError(
            "this send or receive was undone when a wait for it was interrupted, and another has "
            "been made since. Make it again."
        )

    def altered(self) -> BaseException:
        return AuthError(
            "a tensor that may hold a pickle was altered on the way, or comes from no rank of this "
            "job, so it was not delivered. The job was told to trust its network, and should not."
        )
