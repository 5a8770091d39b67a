"""Reading the manual, whose examples and samples the tests hold to the product."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = ["../README.md", "example-plugin/README.md", *sorted(page.name for page in DOCS.glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
KINDS = {"bash": "sh", "": "text"}


def text(page):
    return (DOCS / page).read_text()


def blocks(page, kind):
    return [body for language, body in FENCED.findall(text(page)) if KINDS.get(language, language) == kind]


def spans(page):
    """What the page sets as code outside of its blocks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", text(page)))]


def every(kind):
    return [
        pytest.param(page, body, id=f"{page}-{number}")
        for page in PAGES
        for number, body in enumerate(blocks(page, kind))
    ]


def form(report):
    """A report's lines without what differs between runs: numbers, paths, hosts and quoted code."""
    varying = r"\S*/\S*|\S+\.py:\d+|(?<=node \d) \(.*?\)|\d[\d.e+-]*"
    lines = (line for line in report.splitlines() if line.strip() and not line.startswith("    "))
    return [" ".join(re.sub(varying, "_", line).split()) for line in lines]
