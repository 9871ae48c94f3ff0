"""A MkDocs hook for links from a guide to a file outside docs/, such as `../examples/demo.py`.

Such a link works in the repository as it is. For the site, this adds a page that shows the file,
or lists the folder, and points the link there. A link to a missing file still fails the build.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

_ROOT = Path(__file__).parents[2]
_LINK = re.compile(r"\]\(\.\./([^)#\s]+?)/?(?:#[^)\s]*)?\)")


def on_files(files, config):
    guides = [each for each in files.documentation_pages() if "/" not in each.src_uri]
    for name in sorted({name for each in guides for name in _LINK.findall(each.content_string)}):
        if (_ROOT / name).exists():
            files.append(File.generated(config, _uri(name), content=_page(name)))


def on_page_markdown(markdown, page, **_):
    if "/" in page.file.src_uri:
        return markdown
    return _LINK.sub(lambda link: f"]({_uri(link[1])})", markdown)


def _uri(name):
    return f"source/{name.replace('/', '-').lstrip('.')}.md"


def _page(name):
    path = _ROOT / name
    if path.is_dir():
        text = "\n".join(sorted(each.name for each in path.glob("[!._]*")))
    else:
        text = path.read_text()
    header = "---\nsearch:\n  exclude: true\n---"
    return f"{header}\n# `{name}`\n\n````{path.suffix[1:] or 'text'}\n{text}\n````\n"
