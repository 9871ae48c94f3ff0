"""docs/settings.md lists exactly the variables that the source uses, with their defaults."""

import ast
import re

from hixl.base.settings import Settings
from tests.support import ROOT

PACKAGES = "hixl", "collectives", "kvpool", "launcher"
VARIABLE = re.compile(r"[A-Z]+(_[A-Za-z]+)*_[A-Za-z]+")
ROWS = [
    [cell.strip() for cell in line.split("|")[1:]]
    for line in (ROOT / "docs/settings.md").read_text().splitlines()
    if line.startswith("| `")
]
DEFAULTS = {name: row[1] for row in ROWS for name in re.findall(r"`(\w+)`", row[0])}


def variables_in(source):
    """The environment variables that the source reads, and strings that look like such names."""
    if not re.search("environ|envvar|getenv|HIXL_", source):
        return set()
    strings = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    named = {each for each in strings if isinstance(each, str) and VARIABLE.fullmatch(each)}
    asked = re.findall(r'(?:environ\[|environ\.get\(|getenv\(|envvar=|_borrowed\()"(\w+)"', source)
    return named | {*asked, *re.findall(r'"(PYTHON[A-Z]+)"', source)}


def test_the_table_has_every_variable_and_no_other():
    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    used = set().union(*(variables_in(path.read_text()) for path in files))
    assert used - {"STRICT_SPREAD"} == DEFAULTS.keys()  # a placement strategy of Ray
    assert not [path for path in ROOT.glob("hixl/native/**/*pp") if "getenv" in path.read_text()]


def test_the_defaults_in_the_table_are_the_real_ones():
    for setting in Settings.variables():
        if not setting.metadata["is_place"] and setting.default not in (None, ""):
            variable, parse = setting.metadata["variable"], setting.metadata["parse"]
            assert parse(DEFAULTS[variable]) == setting.default, variable
