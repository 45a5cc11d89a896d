from manual import code_of, output_of, promised


def test_the_manual_prints_what_it_says():
    code = code_of("docs/iterators.md")
    assert output_of("-c", code).splitlines() == promised(code)
