import re

from test_examples import ROOT, output_of


def test_the_sharded_model_matches_the_serial_one():
    output = output_of("-m", "coterie", "run", "-n", "4", ROOT / "examples/sharded_embedding.py")
    first, last = map(
        float, re.search(r"4 ranks took the loss from (\S+) to (\S+)", output).groups()
    )
    assert last < first / 2
    assert float(re.search(r"serial model: (\S+)", output)[1]) < 1e-9


def test_the_code_in_the_manual_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sparse.md").read_text(), re.S)
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    output = output_of("-m", "coterie", "run", "-n", "2", tmp_path / "manual.py")
    promised = re.findall(r"print\(.*\) +# (.*)", "\n".join(blocks))
    assert len(promised) >= 2
    assert sorted(output.splitlines()) == sorted(f"[{r}] {p}" for r in (0, 1) for p in promised)
