"""The secret that a process must prove to join a job."""

from __future__ import annotations

import codecs
import contextlib
import hmac
import os
import pwd

from coterie._errors import AuthError
from coterie._system import settings

FILE = "~/.coterie/token"
ADVICE = (
    "Give all ranks the same token: set COTERIE_TOKEN, pass token= to init, or copy "
    f"{FILE} to every host."
)


def check(token: object) -> None:
    if not isinstance(token, str | bytes | None):
        raise TypeError(f"token must be a string, not {type(token).__name__}")


def find(token: str | bytes | None) -> bytes:
    """The argument, or else COTERIE_TOKEN, or else the user's own, which is made on first use."""
    if token is None:
        token = os.environ["COTERIE_TOKEN"] if settings.get("COTERIE_TOKEN") else _from_home()
    if not (secret := _tidy(os.fsencode(token))):
        raise AuthError(f"the token is empty. {ADVICE}")
    return secret


def derive(token: bytes, *context: bytes) -> bytes:
    """32 bytes that only a holder of the token can compute, and that differ with the context."""
    return hmac.digest(token, b"".join(len(part).to_bytes(4) + part for part in context), "sha256")


def status_key(token: bytes) -> bytes:
    """The key that `coterie status` on another host must prove before a rank answers it."""
    return derive(token, b"inquiries")


def _tidy(token: bytes) -> bytes:
    """Without what pasting adds, or an editor: a byte order mark, line endings, blanks, UTF-16."""
    if token.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            token = token.decode("utf-16").encode()
    lines = token.removeprefix(codecs.BOM_UTF8).splitlines()
    return b"\n".join(filter(None, map(bytes.strip, lines)))


def _from_home() -> bytes:
    path = os.path.expanduser(FILE)
    if not settings.get("HOME"):  # `expanduser` takes an empty one for the root directory.
        with contextlib.suppress(KeyError):
            path = FILE.replace("~", pwd.getpwuid(os.getuid()).pw_dir)
    try:
        if not os.path.isabs(path):
            raise FileNotFoundError("this user has no home")
        if not os.path.exists(path):
            _create(path)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            token = file.read(4096)
    except OSError as error:
        raise AuthError(
            f"there is no token, and {path} can't be used: {error}. {ADVICE}"
        ) from error
    if status.st_mode & 0o077:
        raise AuthError(f"other users can read or change {path}. Run: chmod 600 {path}")
    if not _tidy(token):
        raise AuthError(f"{path} is empty. Delete it, and a new token will be made.")
    return token


def _create(path: str) -> None:
    """Ranks race to do this. A link can't replace a file, so all end up with the first one's."""
    import tempfile  # It is slow to load, and few ranks come here.

    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path)) as draft:
        print(os.urandom(32).hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
