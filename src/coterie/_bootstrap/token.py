"""The secret that a process must prove to join a job."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import tempfile

from coterie._errors import AuthError

ADVICE = (
    "Give all ranks the same token: set COTERIE_TOKEN, pass token= to init, or copy "
    "~/.coterie/token to every host."
)


def find(token: str | bytes | None) -> bytes:
    """The argument, or else COTERIE_TOKEN, or else the user's own, which is made on first use."""
    if token is None:
        token = os.environ.get("COTERIE_TOKEN") or _from_home()
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    # A token that was pasted, or read from a file, often has a line ending.
    if not (secret := os.fsencode(token).strip()):
        raise AuthError(f"the token is empty. {ADVICE}")
    return secret


def derive(token: bytes, *context: bytes) -> bytes:
    """32 bytes that only a holder of the token can compute, and that differ with the context."""
    return hmac.digest(token, b"".join(len(part).to_bytes(4) + part for part in context), "sha256")


def _from_home() -> bytes:
    path = os.path.expanduser("~/.coterie/token")
    try:
        if not os.path.isabs(path):
            raise FileNotFoundError("this user has no home")
        if not os.path.exists(path):
            _create(path)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            token = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise AuthError(
            f"there is no token, and {path} can't be used: {error}. {ADVICE}"
        ) from error
    if status.st_mode & 0o077:
        raise AuthError(f"other users can read or change {path}. Run: chmod 600 {path}")
    if not token.strip():
        raise AuthError(f"{path} is empty. Delete it, and a new token will be made.")
    return token


def _create(path: str) -> None:
    """Ranks race to do this. A link can't replace a file, so all end up with the first one's."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path)) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
