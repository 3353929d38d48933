"""Checks the relative links and anchors in every Markdown file and notebook."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent
DOCUMENTS = sorted(
    path
    for suffix in ("md", "ipynb")
    for pattern in (f"*.{suffix}", f"[!.]*/**/*.{suffix}")
    for path in ROOT.glob(pattern)
    # A virtual environment in the checkout holds other projects' documents.
    if not (ROOT / path.relative_to(ROOT).parts[0] / "pyvenv.cfg").exists()
)


def read_markdown(path):
    """Returns a file's Markdown text, without fenced code blocks."""
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.M | re.S)


def get_anchors(path):
    """Returns the anchors that GitHub gives a file's headings. It numbers repeated ones."""
    headings = re.findall(r"^#+ (.+)", read_markdown(path), re.M)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeat_counts = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{s}-{count}" if count else s for s, count in zip(slugs, repeat_counts, strict=True)}


def find_broken_links(path):
    text = re.sub(r"`[^`]*`", "code", read_markdown(path))
    broken_links = []
    for link in re.findall(r"\]\(([^)\s]+)", text):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        if not target.exists() or (url.fragment and url.fragment not in get_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_resolve(path):
    assert find_broken_links(path) == []


def test_missing_files_and_anchors_are_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b_c`: d\n# Same\n# Same\n```\n# Comment\n[x](fenced.md)\n```\n`f[0](inline)`\n"
        "[x](#a-b_c-d) [x](page.md#same-1) [x](#comment) [x](page.md#same-2) [`x`](absent.md)"
    )
    assert find_broken_links(page) == ["#comment", "page.md#same-2", "absent.md"]
