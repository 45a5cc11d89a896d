import codecs
import os
import stat

import pytest
from meetings import values

import coterie
from coterie._bootstrap import token


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("COTERIE_TOKEN", raising=False)
    return tmp_path / ".coterie" / "token"


def write(file, content, mode=0o600):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    file.chmod(mode)


def test_a_shared_home_needs_no_set_up(job, file, tmp_path):
    env = {"HOME": tmp_path, "COTERIE_TOKEN": None}
    assert values(job.ranks(3, token=None, env=env)) == [6, 6, 6]
    assert len(token.find(None)) == 64


def test_separate_homes_give_an_error_that_says_what_to_copy(job, tmp_path):
    homes = [{"HOME": tmp_path / name, "COTERIE_TOKEN": None} for name in "ab"]
    _, joiner = [job.rank(rank, 2, token=None, env=env) for rank, env in enumerate(homes)]
    error = joiner.error(coterie.AuthError)
    assert "COTERIE_TOKEN" in str(error) and "~/.coterie/token" in str(error)


def test_racing_creators_end_up_with_one_private_file(job, tmp_path):
    def create():
        os.umask(0)
        home = yield
        while True:
            os.environ["HOME"] = home
            home = yield token.find(None)

    racers = [job.start(create, env={"COTERIE_TOKEN": None}) for _ in range(6)]
    values(racers)
    seen = set()
    for turn in range(15):
        folder = tmp_path / str(turn) / ".coterie"
        folder.parent.mkdir()
        for racer in racers:
            racer.resume(str(folder.parent))
        (secret,) = set(values(racers))
        seen.add(secret)
        assert os.listdir(folder) == ["token"]
        assert (folder / "token").read_bytes() == secret + b"\n"
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "token")]
        assert modes == [0o700, 0o600]
    assert len(seen) == 15


def test_the_argument_comes_before_the_setting_and_that_before_the_file(file, monkeypatch):
    write(file, b"file")
    assert token.find(None) == b"file"
    monkeypatch.setenv("COTERIE_TOKEN", "setting")
    assert token.find(None) == b"setting"
    assert token.find("argument") == token.find(b"argument") == b"argument"


@pytest.mark.parametrize(
    "content",
    [
        b"one\ntwo",
        b"one\r\ntwo\r\n",
        b"one\rtwo\r",
        b"\n  one \t\n\ntwo\n\n",
        codecs.BOM_UTF8 + b"one\r\ntwo\r\n",
        codecs.BOM_UTF16_LE + "one\r\ntwo\r\n".encode("utf-16-le"),
        codecs.BOM_UTF16_BE + "one\ntwo\n".encode("utf-16-be"),
    ],
)
def test_a_token_that_was_copied_by_hand_is_the_same(file, content):
    write(file, content)
    assert token.find(None) == token.find(os.fsdecode(content)) == b"one\ntwo"


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_file_that_others_can_use_is_refused(file, mode):
    write(file, b"secret", mode)
    with pytest.raises(coterie.AuthError, match=f"chmod 600 {file}"):
        token.find(None)


@pytest.mark.parametrize("content", [b"", b"\r\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_refused(file, content):
    write(file, content)
    with pytest.raises(coterie.AuthError, match=f"{file} is empty"):
        token.find(None)


def test_a_home_that_cannot_hold_the_file_says_what_to_set(file):
    file.parent.write_text("in the way")
    with pytest.raises(coterie.AuthError, match=r"can't be used.*set COTERIE_TOKEN"):
        token.find(None)
