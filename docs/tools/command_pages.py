"""A MkDocs hook that writes a page for each `hixl` command, from the command's own help."""

import html
import inspect

import click
from mkdocs.structure.files import File

from launcher.cli import hixl


def on_config(config):
    section = next(each for each in config.nav if "Commands" in each)
    section["Commands"] = ["commands/index.md", *(f"commands/{name}.md" for name in hixl.commands)]


def on_files(files, config):
    root = _context(hixl)
    pages = {"index": [*_describe(root, level=1), *_subcommand_table(root, "{}.md")]}
    for name, command in hixl.commands.items():
        pages[name] = _page(_context(command, root))
    for name, lines in pages.items():
        files.append(File.generated(config, f"commands/{name}.md", content="\n".join(lines)))


def _context(command, parent=None):
    return click.Context(command, parent, command.name, **command.context_settings)


def _page(context):
    """A group's subcommands are sections of its page. Equal options are listed once."""
    yield from _describe(context, level=1)
    if not isinstance(context.command, click.Group):
        return
    yield from _subcommand_table(context, f"#hixl-{context.info_name}-{{}}")
    first_with_options = {}
    for command in context.command.commands.values():
        child = _context(command, context)
        options = tuple(_option_table(child))
        first = first_with_options.setdefault(options, child.command_path)
        yield from _describe(child, level=2, options_of=first)


def _describe(context, level, options_of=None):
    command, path = context.command, context.command_path
    yield f"{'#' * level} {path}\n"
    yield f"```text\n{path} {' '.join(command.collect_usage_pieces(context))}\n```\n"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines that must stay as they are
            title, _, lines = paragraph.removeprefix("\b\n").partition("\n")
            yield f"{_escape(title)}\n\n```text\n{inspect.cleandoc(chr(10) + lines)}\n```\n"
        else:
            yield f"{_escape(paragraph)}\n"
    if options_of in (None, path):
        yield from _option_table(context)
    else:
        yield f"The options are those of [{options_of}](#{options_of.replace(' ', '-')}).\n"


def _option_table(context):
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    if records := list(filter(None, (each.get_help_record(context) for each in options))):
        yield "| Option | Description |\n| --- | --- |"
        for names, text in records:
            names, _, choices = names.partition(" [") if "|" in names else (names, "", "")
            choices = ", ".join(f"`{each}`" for each in choices.rstrip("]").split("|") if each)
            yield f"| `{names}` | {_escape(text)} {choices and f'One of {choices}.'} |"
        yield ""


def _subcommand_table(context, link):
    yield "| Command | Description |\n| --- | --- |"
    for name, command in context.command.commands.items():
        summary = _escape(command.get_short_help_str(limit=200))
        yield f"| [`{context.command_path} {name}`]({link.format(name)}) | {summary} |"
    yield ""


def _escape(text):
    """Help is plain text, apart from `code`."""
    parts = text.split("`")
    parts[::2] = [
        html.escape(part, quote=False).translate({ord(c): f"\\{c}" for c in "[]*_|"})
        for part in parts[::2]
    ]
    return "`".join(parts)
