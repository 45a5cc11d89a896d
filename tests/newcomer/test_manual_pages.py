"""The manual as a whole: its links lead somewhere, and none of its code is left untested."""

import re

from manual import ROOT, blocks_of

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def links_of(page):
    """Each link within the project, as the file and the anchor that it leads to."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_link_is_dead():
    dead = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert dead == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [page.name for page in ROOT.glob("docs/*.md") if page.resolve() not in linked] == []


def test_the_index_of_limits_has_every_page_with_limits():
    indexed = {target.name for target, _ in links_of(ROOT / "docs/limits.md")}
    limited = {page.name for page in ROOT.glob("docs/*.md") if "\n## Limits\n" in page.read_text()}
    assert limited - indexed == set()


def test_a_test_names_every_example_and_every_page_with_code():
    others = [path for path in ROOT.glob("tests/**/*.py") if path.name != "test_manual_pages.py"]
    sources = [path.read_text() for path in others]

    def named(path):
        whole = f'"{path.relative_to(ROOT)}"'
        in_parts = f'"{path.parent.name}/{{', f'"{path.stem}"'  # As a test's parameter.
        return any(whole in text or all(part in text for part in in_parts) for text in sources)

    with_code = [*filter(blocks_of, PAGES), *ROOT.glob("examples/*.py")]
    assert [path.name for path in with_code if not named(path)] == []
