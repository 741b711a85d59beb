"""
MkDocs hooks that let one set of links work in the repository and on the site.

The README becomes the home page, and each file outside docs/ that a page links to becomes a page too.
"""

import os
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
OUTER_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")


def get_site_path(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return OUTER_PAGES.get(path, f"source/{path.relative_to(ROOT).as_posix()}.md")


def resolve_link(page: Path, link: str) -> Path:
    return Path(os.path.normpath(page.parent / link))


def on_files(files, config):
    pages = [*OUTER_PAGES, *DOCS.glob("*.md")]
    linked = {resolve_link(page, link) for page in pages for link in LINK.findall(page.read_text("utf-8"))}
    for path in sorted(linked | OUTER_PAGES.keys()):
        if path.is_relative_to(DOCS) or not path.exists():  # MkDocs reports what is missing
            continue
        if path.is_dir():
            text = "\n".join(sorted(each.name for each in path.iterdir() if each.name != "__pycache__"))
        else:
            text = path.read_text("utf-8")
        if path not in OUTER_PAGES:
            text = f"# `{path.relative_to(ROOT).as_posix()}`\n\n````{path.suffix[1:]}\n{text}\n````\n"
        files.append(File.generated(config, get_site_path(path), content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri.startswith("source/"):
        return markdown
    origin = next((path for path, name in OUTER_PAGES.items() if name == page.file.src_uri), DOCS / page.file.src_uri)
    directory = posixpath.dirname(page.file.src_uri) or "."
    return LINK.sub(lambda link: posixpath.relpath(get_site_path(resolve_link(origin, link[0])), directory), markdown)
