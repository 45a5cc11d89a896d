"""torch's own tests of a backend."""

import importlib.metadata
import importlib.util
import json

import pytest
from manual import ROOT, output_of

# torch allows monitored_barrier for the name "gloo" alone, and DDP logs any plugin as "custom".
OUT_OF_REACH = ("test_monitored_barrier_", "test_ddp_logging_data_cpu")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_all_that_a_plugin_can_pass():
    output = output_of(ROOT / "tests/backend/torchs_suite.py", timeout=880)
    outcomes = json.loads(output.splitlines()[-1])
    failures = [
        f"{name}: {outcome}"
        for name, outcome in outcomes.items()
        if outcome not in ("passed", "skipped") and not name.startswith(OUT_OF_REACH)
    ]
    assert not failures, "\n".join(failures)
    least = 108 if importlib.metadata.version("torch").startswith("2.8.") else 109
    assert list(outcomes.values()).count("passed") >= least
