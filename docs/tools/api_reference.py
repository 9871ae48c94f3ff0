"""A Griffe extension that prepares the classes for the API reference."""

import ast

import griffe

_Kind = griffe.DocstringSectionKind


class ApiReference(griffe.Extension):
    def on_class_members(self, *, node, cls, **_):
        """Add the attributes that Griffe misses, such as those in `self.a, self.b = a, b`."""
        for each in ast.walk(node):
            match each:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) if name not in cls.members:
                    cls.set_member(name, griffe.Attribute(name, lineno=cls.lineno))

    def on_module_members(self, *, node, mod, **_):
        """Add the constants that Griffe misses, which are those in `A, B = 1, 2`."""
        for each in node.body:
            match each:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, value in zip(targets, values, strict=True):
                        constant = griffe.Attribute(target.id, lineno=each.lineno)
                        constant.value, constant.labels = ast.unparse(value), {"module-attribute"}
                        mod.set_member(target.id, constant)

    def on_class(self, *, cls, **_):
        sections = cls.docstring.parsed if cls.docstring else []
        _move_attribute_descriptions(cls, sections)
        _hide_internal_constructor(cls, sections)

    def on_attribute(self, *, attr, **_):
        if "class-attribute" not in attr.labels and "module-attribute" not in attr.labels:
            attr.value = None  # the expression in the constructor is an internal detail
        attr.labels -= {"class-attribute", "instance-attribute", "module-attribute"}


def _move_attribute_descriptions(cls, sections):
    """Show each line of `Attributes:` under the attribute's own heading, and not twice."""
    for section in [each for each in sections if each.kind is _Kind.attributes]:
        for described in list(section.value):
            member = cls.members.get(described.name)
            if member is not None and not member.has_docstring:
                member.docstring = griffe.Docstring(described.description, parent=member)
                section.value.remove(described)
        if not section.value:
            sections.remove(section)


def _hide_internal_constructor(cls, sections):
    """A class whose docstring has no `Args:` takes none, or only the library creates it."""
    has_arguments = any(each.kind is _Kind.parameters for each in sections)
    if not has_arguments and "dataclass" not in cls.labels:
        cls.members.pop("__init__", None)
