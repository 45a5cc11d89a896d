"""Reads from /proc how much memory a rank takes to join a group and make large calls."""

from pathlib import Path

from ranks.cases import CASES, random_values
from ranks.with_coterie import Coterie


def _status() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[-1] == "kB"}


def _segments() -> dict[str, int]:
    """Return the extent of every writable shared mapping, touched or not, by device and inode."""
    extents: dict[str, int] = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, offset, device, inode = line.split()[:5]
        if permissions[1] == "w" and permissions[3] == "s":
            start, end = (int(address, 16) for address in addresses.split("-"))
            key = f"{device} {inode}"
            extents[key] = max(extents.get(key, 0), int(offset, 16) + end - start)
    return extents


class Footprint:
    def __init__(self) -> None:
        # Loads numpy.random, whose memory is not the library's.
        random_values(0, 0)
        self.before = _status()["RssAnon"]
        self.library = Coterie()

    def measure(self, collective: str, nbytes: int) -> dict[str, object]:
        """Return peak private growth since before `init`, arrays aside, and the shared segments."""
        case = CASES[collective](self.library, nbytes // 4, False)
        arrays = [case.x, *([case.out] if hasattr(case, "out") else [])]
        for array in arrays:
            array[:] = 0
        case.reset(self.library.size)
        Path("/proc/self/clear_refs").write_text("5")
        case.run()
        status = _status()
        # The high-water mark, reset above, shows what was allocated and freed within the calls.
        peak = status["RssAnon"] + status["VmHWM"] - status["VmRSS"]
        return {
            "private": peak - self.before - sum(array.nbytes for array in arrays),
            "segments": _segments(),
            "wrong": case.count_wrong(),
        }
