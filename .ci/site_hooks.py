"""MkDocs hooks. Pages link as in the repository, so the site takes in the files outside docs/ that they name."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "benchmarks/README.md": "benchmarks.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def _place(path):
    """Say where a file lies in the site. Source files become text, which browsers show."""
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return PAGES.get(path) or f"repository/{path.relative_to(ROOT)}.txt".replace("/.", "/dot.")


def on_files(files, config):
    pages = [*PAGES, *DOCS.rglob("*.md")]
    linked = {(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text("utf-8"))}
    for path in sorted(linked | set(PAGES)):
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, _place(path), abs_src_path=os.fspath(path)))


def on_page_markdown(markdown, page, **_):
    in_repository, in_site = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent
    return LINK.sub(lambda link: os.path.relpath(_place((in_repository / link[0]).resolve()), in_site), markdown)
