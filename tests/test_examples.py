"""The examples, and the code in the README, run as a user runs them."""

import re

import pytest
from manual import ROOT, blocks_of, output_of, output_of_job


@pytest.mark.parametrize("ranks", [1, 4])
def test_k_means_matches_the_serial_answer(ranks):
    output = output_of_job(ranks, ROOT / "examples/kmeans.py")
    assert f"{ranks} ranks found 8 clusters" in output
    assert "the same bits on every rank: yes" in output
    assert float(re.search(r"serial answer: (\S+)", output)[1]) < 1e-9


@pytest.mark.parametrize("ranks", [1, 6])
def test_heat_on_uneven_tiles_matches_the_serial_answer(ranks):
    output = output_of_job(ranks, ROOT / "examples/heat.py")
    assert f"{ranks} ranks settled a 61 x 47 plate in 1691 steps" in output
    assert "the same bits as the serial answer: yes" in output


def test_training_on_uneven_shards_ends_together():
    script = ROOT / "examples/sharded_training.py"
    assert "150 steps on 3 ranks" in output_of_job(3, script)


def test_the_readme_prints_what_it_says(tmp_path):
    script, spawning = blocks_of("README.md")
    (tmp_path / "hello.py").write_text(script)
    output = output_of_job(4, tmp_path / "hello.py")
    total = re.search(r"print\(total\) +# (.*)", script)[1]
    assert sorted(output.splitlines()) == [f"[{rank}] {total}" for rank in range(4)]
    assert output_of("-c", spawning).strip() == spawning.rpartition("# ")[2].strip()


def test_importing_coterie_loads_no_optional_package():
    optional = {"torch", "jax", "ray", "ml_dtypes", "matplotlib", "typer", "rich"}
    code = "import coterie, sys; coterie.init().all_reduce(1.0); print(*sys.modules)"
    loaded = set(output_of("-c", code).split())
    assert "coterie._native" in loaded
    assert not loaded & optional
