"""The manual's links lead somewhere, and its reference names what the code has."""

import re
from dataclasses import fields

import pytest

from comfyui_parallel_dit import ParallelConfig
from comfyui_parallel_dit.dist_backend.planning.config import KERNELS
from support import interface
from support.comfy import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_page_and_its_heading(page):
    links = [each.partition("#") for each in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    targets = [(page.parent / path if path else page, anchor) for path, _, anchor in links]
    assert [(path, at) for path, at in targets if not path.exists() or (at and at not in anchors(path))] == []


def test_the_code_names_only_pages_that_exist():
    sources = [path for part in ("benchmarks", "dist_backend", "nodes") for path in REPOSITORY.glob(f"{part}/**/*.py")]
    named = {each for path in sources for each in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [each for each in named if not (REPOSITORY / each).exists()] == []


def test_the_reference_has_every_node_setting_and_command():
    nodes = [each.stem for each in REPOSITORY.glob("web/docs/*.md")]
    names = [*nodes, *(each.name for each in fields(ParallelConfig)), *KERNELS, *interface.flags()]
    text = (REPOSITORY / "docs" / "reference.md").read_text()
    assert [each for each in names if f"`{each}`" not in text] == []
