"""Ruff checks the sections that a docstring has. This checks that a public one has them at all."""

import ast
import re

import pytest

from tests.surface import MADE_BY_THE_LIBRARY, public_definitions


def missing_from(docstring, function, is_constructor=False):
    arguments = function.args
    names = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    names = [each.arg for each in (*names, arguments.vararg, arguments.kwarg) if each]
    missing = [
        name
        for name in names
        if name not in ("self", "cls") and not re.search(rf"^ +\**{name}: ", docstring, re.M)
    ]
    decorators = set(map(ast.unparse, function.decorator_list))
    has_result = ast.unparse(function.returns or ast.Constant(None)) != "None"
    needs_result = has_result and not is_constructor and "property" not in decorators
    if needs_result and not re.search(r"^(Returns|Yields):$", docstring, re.M):
        missing.append("its result")
    return missing


def gaps(node):
    """A constructor's arguments belong in the docstring of its class."""
    docstring = ast.get_docstring(node) or ""
    if isinstance(node, ast.FunctionDef):
        yield from (f"{node.name}: {each}" for each in missing_from(docstring, node))
        return
    for member in node.body:
        match member:
            case ast.AnnAssign(ast.Name(name)) if not name.startswith("_"):
                if not re.search(rf"^ +{name}: ", docstring, re.M):
                    yield f"{node.name}: {name}"
            case ast.FunctionDef("__init__") if node.name not in MADE_BY_THE_LIBRARY:
                yield from (f"{node.name}: {x}" for x in missing_from(docstring, member, True))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if not name.startswith("_"):
                if not any(ast.unparse(each).endswith(".setter") for each in member.decorator_list):
                    missing = missing_from(ast.get_docstring(member) or "", member)
                    yield from (f"{node.name}.{name}: {each}" for each in missing)


@pytest.mark.parametrize("module", sorted({home for home, _ in public_definitions()}))
def test_public_docstrings_give_every_argument_field_and_result(module):
    nodes = [node for home, node in public_definitions() if home == module]
    assert [gap for node in nodes for gap in gaps(node)] == []
