"""The launcher's side of a trace."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Callable

from coterie._launch.job import RankProcess
from coterie._tools.trace.recording import Recording, make_segment
from coterie._tools.trace.summary import Summary
from coterie._tools.trace.timeline import Timeline


class Tracer:
    """Raises OSError if `path` can't be written, so that no job is run in vain."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._origin = time.monotonic_ns()
        self._processes: list[tuple[RankProcess, int]] = []
        with open(path, "ab"):  # An earlier trace stays until there is a new one.
            pass

    def start(self, launch: Callable[..., RankProcess]) -> None:
        """`launch(fds=...)` starts a rank, for the first time or again."""
        with contextlib.ExitStack() as on_failure:
            segment = make_segment()
            on_failure.callback(os.close, segment)
            self._processes.append((launch(fds=[segment]), segment))
            on_failure.pop_all()

    def finish(self) -> tuple[bool, list[str]]:
        """Write the file once the ranks have ended. Returns whether it worked, and what to say."""
        summary = Summary()
        lives: collections.Counter[int] = collections.Counter()
        try:
            with open(self._path, "wb") as file:
                timeline = Timeline(file, self._origin)
                for rank, segment in sorted(self._processes, key=lambda each: each[0].number):
                    recording = Recording.read(segment, rank, lives[rank.number])
                    os.close(segment)
                    lives[rank.number] += 1
                    timeline.add(recording)
                    summary.add(recording)
                timeline.finish()
        except (OSError, KeyboardInterrupt) as error:
            return False, [f"could not write {self._path}: {str(error) or 'interrupted'}"]
        return True, [*summary.lines(), f"wrote {self._path}, which ui.perfetto.dev opens"]
