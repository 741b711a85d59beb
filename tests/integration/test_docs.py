"""The Python examples in the docs run, and the links resolve."""

import re
from pathlib import Path

import pytest

import sb3_dueling
from sb3_dueling import config
from sb3_dueling.policies import ARCHITECTURE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(page, tmp_path, monkeypatch):
    """An exception in an example fails the test."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in EXAMPLES[page]:
        exec(compile(re.sub("[25]0_000", "500", example), page, "exec"), namespace)  # a full run takes too long


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_is_collected(page):
    """An indented fence, or one that says ``py``, would not be found."""
    assert len(EXAMPLES[page.name]) == len(re.findall(r"(?:```|~~~) *py", page.read_text(), re.IGNORECASE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_api_reference_lists_every_exported_name():
    page = (ROOT / "docs" / "api.md").read_text()
    listed = re.findall(r"^::: [\w.]+\.(\w+)$", page, re.MULTILINE)
    assert [name for name in sb3_dueling.__all__ if getattr(sb3_dueling, name).__name__ not in listed] == []


def test_settings_page_matches_defaults():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in config.SETTINGS if f"`{name}`" not in page] == []
    keywords = ARCHITECTURE[ARCHITECTURE.index("dueling") :]
    assert [name for name in keywords if f"`{name}`" not in page] == []
    defaults = [
        config.DQNConfig.resolve({}, config.DefaultsContext(1, uses_images)).to_dict() for uses_images in (False, True)
    ]
    rows = re.findall(r"^\| `(\w+)` \| (\d[\d.,e-]*).*? \| (\d[\d.,e-]*)", page, re.MULTILINE)
    assert len(rows) > 10
    for name, *cells in rows:
        expected = [values[name].frequency if name == "train_freq" else values[name] for values in defaults]
        assert [float(cell.replace(",", "")) for cell in cells] == expected, name
