"""Every `--help` has a valid example, and describes each option."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from launcher.cli import hixl
from tests.surface import commands


def parse(words):
    """Check the arguments as running them would, and give the name of the command they are for."""
    command, path = hixl, ["hixl"]
    while isinstance(command, click.Group):
        command = command.commands[words[len(path)]]
        path.append(words[len(path)])
    command.make_context(path[-1], words[len(path) :])
    return " ".join(path)


@pytest.mark.parametrize("name", commands())
def test_help_has_an_example_that_parses(name):
    shown = CliRunner().invoke(hixl, [*name.split()[1:], "--help"]).output
    examples = re.search(r"^  Examples?:\n((?:    hixl .*\n)+)", shown, re.MULTILINE)
    assert examples, shown
    used = [parse(shlex.split(each)) for each in re.split(r"\n|&&", examples[1].strip())]
    assert any(each.startswith(name) for each in used)


@pytest.mark.parametrize("name", commands())
def test_every_option_has_a_description(name):
    options = [each for each in commands()[name].params if isinstance(each, click.Option)]
    assert [each.name for each in options if not each.help] == []


@pytest.mark.parametrize("line", ["hixl run -n 0 job.py", "hixl pool stats --jason", "hixl worker"])
def test_a_wrong_example_would_be_noticed(line):
    with pytest.raises(click.UsageError):
        parse(line.split())
