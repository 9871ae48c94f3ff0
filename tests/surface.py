"""The public surface, as text. After a deliberate change: `python -m tests.surface`.

With `--files`, it prints the files that define public names. It is read from the source, so
it needs neither PyTorch nor vLLM.
"""

import ast
import copy
import sys
from dataclasses import fields
from functools import cache
from pathlib import Path

import click

from hixl.base.settings import Settings
from launcher.cli import hixl
from tests.support import ROOT

KEPT = Path(__file__).with_name("surface.txt")
PACKAGES = ("hixl", "collectives", "kvpool", "launcher")

# No `__all__` has these, but public calls return them.
RETURNED = (
    ("hixl.trace.metrics", "MetricsServer"),
    ("collectives.api.operations", "Operations"),
    ("collectives.moe.parallel", "NonBlocking"),
    ("collectives.moe.stats", "PhaseStats"),
)

# Only the library makes these, so their constructors are no part of the promise.
MADE_BY_THE_LIBRARY = {
    "PrefixLease",
    *("Buffer", "Graph", "Peer", "PreparedTransfer", "Region", "RemoteRegion", "Transfer", "Work"),
    *("Weights", "MetricsServer", "Communicator", "Operations", "NonBlocking", "Routed"),
    *("Claim", "Client", "Lease", "Request"),
}

HEADING = """\
# What hixl promises: names, signatures, fields, commands, variables and routes.
# A class with no __init__ here is made by the library, or from its fields.
# Written by `python -m tests.surface`."""


def describe():
    sections = [HEADING]
    for module in public_modules():
        lines = [line for name in exported(module) for line in definition(module, name)]
        sections.append(section(module, lines))
    returned = [line for place in RETURNED for line in definition(*place)]
    sections += [
        section("Returned by the above", returned),
        section("Commands", command_lines()),
        section("Environment", variable_lines()),
        section("Routes of hixl serve", route_lines()),
    ]
    return "\n\n".join(sections) + "\n"


def section(title, lines):
    return "\n".join([f"== {title}", "", *lines])


# The library.


def public_modules():
    for package in PACKAGES:
        paths = (path.relative_to(ROOT) for path in (ROOT / package).rglob("*.py"))
        names = (".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths)
        yield from (name for name in sorted(names) if exported(name))


def public_definitions():
    """The module and the syntax tree of each public function and class."""
    places = [(module, name) for module in public_modules() for name in exported(module)]
    found = [find(*place) for place in (*places, *RETURNED)]
    return [
        (home, node) for home, node in found if isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]


@cache
def path_of(module):
    stem = ROOT / module.replace(".", "/")
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")


@cache
def statements(module):
    return ast.parse(path_of(module).read_text()).body


def exported(module):
    if "__all__" not in path_of(module).read_text():
        return []
    return ast.literal_eval(find(module, "__all__")[1])


def find(module, name):
    """The module that defines a name, and its definition or value there. None if it is not ours."""
    for node in statements(module):
        match node:
            case ast.FunctionDef() | ast.ClassDef() if node.name == name:
                return module, node
            case ast.Assign([ast.Name(target)], value) if target == name:
                return module, value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, value in zip(targets, values, strict=True):
                    if target.id == name:
                        return module, value
            case ast.ImportFrom(source, names) if source.partition(".")[0] in PACKAGES:
                if source != module and name in [alias.name for alias in names]:
                    return find(source, name)
    return module, None


def definition(module, name):
    home, node = find(module, name)
    match node:
        case None if path_of(f"{module}.{name}").exists():
            return [f"module {name}"]
        case ast.FunctionDef():
            return [f"def {signature(home, node)}"]
        case ast.ClassDef():
            bases, found = members(home, node)
            if name in MADE_BY_THE_LIBRARY:
                found.pop("__init__", None)
            heading = f"class {name}({', '.join(bases)})" if bases else f"class {name}"
            # Fields are positional, so they keep their order. That of the rest means nothing.
            in_order = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            names = [*in_order, *sorted(found.keys() - set(in_order))]
            return [heading, *(f"    {found[each]}" for each in names if each in found)]
    return [f"{name} = {ast.unparse(node)}"]


def members(module, cls):
    """Its public bases, and by name, a line for each member that it does not get from those."""
    bases, found = [], {}
    for base in cls.bases:
        name = ast.unparse(base).partition("[")[0]
        home, node = find(module, name)
        if node is None or name in documented_names():
            bases.append(name)
        else:
            more, inherited = members(home, node)
            bases, found = bases + more, found | inherited
    for node in cls.body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                found |= method(module, node, found)
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                found[name] = ast.unparse(node)
    for name in sorted(attributes_set_in(cls)):
        found.setdefault(name, name)
    return bases, {name: line for name, line in found.items() if is_public(name) or name == "_"}


@cache
def documented_names():
    return {name for module in public_modules() for name in exported(module)} | {
        name for _, name in RETURNED
    }


def attributes_set_in(cls):
    for node in ast.walk(cls):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def method(module, node, earlier):
    decorators = [ast.unparse(each) for each in node.decorator_list]
    if "property" in decorators:
        return {node.name: f"{node.name}: {ast.unparse(node.returns)}, read-only"}
    if f"{node.name}.setter" in decorators:
        return {node.name: earlier[node.name].removesuffix(", read-only")}
    marks = [each for each in decorators if each in ("classmethod", "contextmanager")]
    marks.append("async def" if isinstance(node, ast.AsyncFunctionDef) else "def")
    return {node.name: " ".join([*marks, signature(module, node)])}


def signature(module, node):
    """A default that is a constant of ours is given by its value."""
    arguments = copy.deepcopy(node.args)
    for defaults in (arguments.defaults, arguments.kw_defaults):
        for index, default in enumerate(defaults):
            if isinstance(default, ast.Name) and default.id.isupper():
                defaults[index] = find(module, default.id)[1]
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{node.name}({ast.unparse(arguments)}){returns}"


def is_public(name):
    is_plumbing = name in ("__del__", "__post_init__", "__reduce__", "__repr__", "__slots__")
    return not name.startswith("_") or (name.endswith("__") and not is_plumbing)


# The command, the environment and the server.


def commands(command=hixl, name="hixl"):
    """All of them, groups too, by their full names."""
    found = {name: command}
    for word, each in sorted(getattr(command, "commands", {}).items()):
        found |= commands(each, f"{name} {word}")
    return found


def command_lines():
    first_with = {}
    for name, command in commands().items():
        lines = tuple(f"    {parameter(each)}" for each in command.params)
        if lines and first_with.setdefault(lines, name) != name and len(lines) > 1:
            yield f"{name}, as {first_with[lines]}"
        else:
            yield from (name, *lines)


def parameter(each):
    about = each.to_info_dict()
    is_option = isinstance(each, click.Option)
    words = [" ".join(each.opts + each.secondary_opts) if is_option else each.human_readable_name]
    if not about.get("is_flag"):
        words.append("|".join(about["type"].get("choices", ())) or f"<{each.type.name}>")
    if each.multiple or each.nargs == -1:
        words.append("...")
    if each.envvar:
        words.append(f"or ${each.envvar}")
    if each.required:
        words.append("required")
    elif about["default"] is not None and about["default"] is not False:
        words.append(f"= {about['default']}")
    return " ".join(words)


def variable_lines():
    for setting in Settings.variables():
        alias = setting.metadata["alias"]
        names = setting.metadata["variable"] + (f" or {alias.variable}" if alias else "")
        yield names if setting.default in (None, "") else f"{names} = {setting.default}"
    yield from filter(None, (setting.metadata.get("borrowed") for setting in fields(Settings)))


def route_lines():
    """With the fields of the bodies that they take."""
    from kvpool.serving import api, bodies

    for route in api.create_app(None, None, "model").routes:
        yield f"{' '.join(sorted(route.methods))} {route.path}"
    for body in (bodies.Completion, bodies.Chat):
        yield f"{body.__name__}: {', '.join(body.model_fields)}"


if __name__ == "__main__":
    if sys.argv[1:] == ["--files"]:
        print(*sorted({path_of(home).relative_to(ROOT) for home, _ in public_definitions()}))
    else:
        KEPT.write_text(describe())
