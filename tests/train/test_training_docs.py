import re

import pytest
from manual import ROOT, output_of, output_of_job


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_transformer_matches_its_serial_run():
    output = output_of_job(4, ROOT / "examples/transformer.py", timeout=280)
    assert "on a 2 x 2 mesh, skipping [3]" in output
    assert float(re.search(r"fell from \S+ to (\S+)", output)[1]) < 0.5
    assert float(re.search(r"weights: (\S+)", output)[1]) < 1e-4


def test_training_needs_no_optional_package():
    code = """
import sys, numpy as np, coterie, coterie.train as train
world, x = coterie.init(), np.ones(2, np.float16)
train.GradientSync(world, [x]).wait()
optimizer = train.ShardedOptimizer(world, [x], lambda *_: None, scaler=train.LossScaler(world))
optimizer.step([x], max_norm=1)
optimizer.load_state_dict(optimizer.state_dict())
sys.exit(", ".join({"torch", "ml_dtypes"} & set(sys.modules)) or None)
"""
    output_of("-c", code)
