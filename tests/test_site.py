"""The documentation site builds strictly, and has an entry for each public name and command."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.surface import KEPT, commands

pytestmark = pytest.mark.xdist_group("site")  # so that the site is built only once

pytestmark = pytest.mark.slow  # `make docs` builds the site too

MKDOCS = """
import sys
sys.modules.update(torch=None, transformers=None, vllm=None)  # importing them now fails
from mkdocs.__main__ import cli
cli()
"""
MEMBER = re.compile(r"(?:(?:async|class|classmethod|contextmanager|def) )*(\w+)")


def build(folder, site):
    command = [sys.executable, "-c", MKDOCS, "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The HTML of each page, by its path in the site."""
    done = build(ROOT, site := tmp_path_factory.mktemp("site"))
    assert done.returncode == 0, done.stderr
    return {str(page.relative_to(site)): page.read_text() for page in site.rglob("*.html")}


def anchors(pages, folder):
    texts = [text for name, text in pages.items() if name.startswith(folder)]
    return {anchor for text in texts for anchor in re.findall(r'<h\d id="([^"]+)"', text)}


def public_names():
    """Dotted names from surface.txt. A class under "Returned by the above" has no module."""
    library = KEPT.read_text().partition("== Commands")[0]
    for section in library.split("\n== ")[1:]:
        title, *lines = filter(None, section.splitlines())
        prefix, owner = "" if " " in title else f"{title}.", None
        for line in lines:
            name = MEMBER.match(line.strip())[1]
            if not line.startswith(" "):
                owner = prefix + name
                yield from [] if name == "module" else [owner]
            elif name not in ("_", "__init__"):  # a constructor is shown as its class
                yield f"{owner}.{name}"


def test_every_public_name_has_an_entry(pages):
    found, wanted = anchors(pages, "reference/"), list(public_names())
    found |= {re.sub(r"^([a-z_]+\.)+(?=[A-Z])", "", each) for each in found}
    assert len(wanted) > 400 and [name for name in wanted if name not in found] == []
    assert {"collectives.Communicator.all_reduce", "hixl.Transfer.wait"} <= found  # inherited


def test_every_command_and_option_has_an_entry(pages):
    found = anchors(pages, "commands/")
    for name, command in commands().items():
        assert name.replace(" ", "-") in found
        page = pages[f"commands/{[*name.split(), 'index'][1]}.html"]
        options = [each for param in command.params for each in param.opts if each[0] == "-"]
        assert [each for each in options if not re.search(rf"<td><code>.*{each}\b", page)] == []


def test_no_page_loads_anything_from_another_host(pages):
    external = re.compile(r'<(?:script|link|img|iframe)\b[^>]*(?:src|href)="(?:\w+:)?//[^"]*')
    assert [each for text in pages.values() for each in external.findall(text)] == []


@pytest.mark.slow
def test_broken_links_and_unlisted_pages_fail_the_build(tmp_path):
    for path in ROOT.iterdir():
        if path.name != "docs":
            (tmp_path / path.name).symlink_to(path)
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (docs / "unlisted.md").write_text("[a](absent.md), [b](index.md#absent), [c](../absent.py)")
    done = build(tmp_path, tmp_path / "built")
    warnings = "\n".join(line for line in done.stderr.splitlines() if line.startswith("WARNING"))
    assert done.returncode == 1
    for cause in ("not included in the", "'absent.md'", "'#absent'", "absent.py"):
        assert cause in warnings, done.stderr
