import re

from manual import ROOT, code_of, output_of_job, promised


def test_the_sharded_model_matches_the_serial_one():
    output = output_of_job(4, ROOT / "examples/sharded_embedding.py")
    first, last = map(
        float, re.search(r"4 ranks took the loss from (\S+) to (\S+)", output).groups()
    )
    assert last < first / 2
    assert float(re.search(r"serial model: (\S+)", output)[1]) < 1e-9


def test_the_code_in_the_manual_runs(tmp_path):
    code = code_of("docs/sparse.md")
    (tmp_path / "manual.py").write_text(code)
    output, lines = output_of_job(2, tmp_path / "manual.py"), promised(code)
    assert len(lines) >= 2
    assert sorted(output.splitlines()) == sorted(f"[{r}] {line}" for r in (0, 1) for line in lines)
