import pytest
from manual import ROOT, blocks_of, output_of_job, promised


def lines_of(script, ranks):
    return sorted(line.partition("] ")[2] for line in output_of_job(ranks, script).splitlines())


@pytest.mark.parametrize(("page", "ranks"), [("fetch", 3), ("windows", 2)])
def test_the_manual_prints_what_it_says(page, ranks, tmp_path):
    (code,) = blocks_of(f"docs/{page}.md")
    (tmp_path / "page.py").write_text(code)
    assert lines_of(tmp_path / "page.py", ranks) == sorted(promised(code))


def test_the_kv_cache_arrives_whole():
    assert lines_of(ROOT / "examples/kv_cache.py", 2) == [
        "decode matched a single process on 5 of 5 requests",
        "prefill wrote 816 pages",
    ]
