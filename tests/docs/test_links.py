"""Every relative link in the Markdown pages leads to a file, and to a heading if it names one."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/**/*.md")])


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The page's headings as GitHub spells them in links."""
    blocks = tokens(page)
    headings = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"]
    texts = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def targets(page):
    parts = [part for block in tokens(page) for part in block.children or ()]
    return [part.attrGet("href") or part.attrGet("src") for part in parts if part.type in ("link_open", "image")]


def resolves(page, target):
    address = urlsplit(target)
    if address.scheme:
        return True
    file = page.parent / unquote(address.path) if address.path else page
    return file.exists() and (not address.fragment or unquote(address.fragment) in anchors(file))


def broken_links(page):
    return [target for target in targets(page) if not resolves(page, target)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_of_a_page_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page_of_the_manual():
    linked = {ROOT / urlsplit(target).path for target in targets(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_missing_files_and_headings_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Faults, and `run.json`\n"
        "[fine](#faults-and-runjson) [fine](page.md) [fine](https://example.org/gone.md)\n"
        "[no file](gone.md) ![no image](gone.png) [only a comment](page.md#comment)\n"
        "```sh\n# comment\n```\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "page.md#comment"]
