"""The manual's links lead somewhere, and the files that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]

CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)]+)\)")
REPOSITORY_PATH = re.compile(r"(?<![\w/.-])(?:actors|cluster|deploy|scripts|tests)/[\w./-]*[\w/]")
MODULE = re.compile(r"(?<![\w/.-])(?:cluster\.launch|scripts)(?:\.\w+)+")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in HEADING.findall(prose(page))]
    return [each.replace(" ", "-") for each in words]


def relative_links(page):
    return [link for link in LINK.findall(prose(page)) if "://" not in link]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").exists()


@each_page
def test_links_and_anchors_lead_somewhere(page):
    assert [link for link in relative_links(page) if not leads_somewhere(page, link)] == []


@each_page
def test_named_files_exist(page):
    assert [path for path in REPOSITORY_PATH.findall(page.read_text()) if not (ROOT / path).exists()] == []


@each_page
def test_named_modules_exist(page):
    assert [name for name in MODULE.findall(page.read_text()) if not is_module(name)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(relative_links(README))
