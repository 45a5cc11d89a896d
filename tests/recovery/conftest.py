import subprocess

import pytest
from jobs import COTERIE_RUN


@pytest.fixture
def run(jobs):
    def finish(source, *flags):
        program = jobs.program(source)
        command = [*COTERIE_RUN, *map(str, flags), program.path]
        done = subprocess.run(command, env=jobs.env, capture_output=True, text=True, timeout=90)
        own = [line for line in done.stderr.splitlines() if line.startswith("coterie: ")]
        return done.returncode, program.said(), "\n".join(own), done.stderr

    return finish
