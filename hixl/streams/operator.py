"""Registers a kernel as a PyTorch operator."""

from collections.abc import Callable
from typing import Any

import torch

from hixl.base.arrays import as_array
from hixl.errors import UsageError
from hixl.streams.program import Program

_ARGUMENT_TYPES = ("Tensor", "int", "SymInt", "float", "bool")

_libraries: list[Any] = []  # PyTorch removes an operator when its library is freed


def register(
    program: Program,
    schema: str,
    outputs: Callable[..., Any] | None,
    num_blocks: int | Callable[..., int],
) -> Any:
    parsed = _parse(schema)
    if bool(parsed.returns) != (outputs is not None):
        raise UsageError("pass `outputs` if the schema returns tensors, and only then")
    allocate = outputs or (lambda *_: None)

    def complete(given: tuple[Any, ...]) -> tuple[Any, ...]:
        """PyTorch leaves out the last arguments if they have their default values."""
        return *given, *(each.default_value for each in parsed.arguments[len(given) :])

    def run(*given: Any) -> Any:
        given = complete(given)
        if len(devices := {str(each.device) for each in given if torch.is_tensor(each)}) > 1:
            raise UsageError(f"{parsed.name} got tensors on {' and '.join(sorted(devices))}")
        result = allocate(*given)
        results = [result] if torch.is_tensor(result) else result or []
        blocks = num_blocks(*given) if callable(num_blocks) else num_blocks
        program.plan_launch(blocks, [*map(_as_argument, parsed.arguments, given), *results])()
        return result

    namespace, name = parsed.name.split("::")
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        library.define(schema.partition("::")[2])
    except RuntimeError as error:
        raise UsageError(f"PyTorch refuses the operator {parsed.name}: {error}") from None
    _libraries.append(library)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(parsed.name, lambda *given: allocate(*complete(given)), lib=library)
    return getattr(getattr(torch.ops, namespace), name)


def _parse(schema: str) -> Any:
    try:
        parsed = torch._C.parse_schema(schema)  # noqa: SLF001  (has no public name)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{schema!r} is not an operator's schema: {error}") from None
    if "::" not in parsed.name or parsed.overload_name:
        raise UsageError(f"the schema {schema!r} must begin with `namespace::name(`")
    for each in parsed.arguments:
        if str(each.type) not in _ARGUMENT_TYPES or each.kwarg_only:
            kinds = ", ".join(_ARGUMENT_TYPES)
            raise UsageError(f"{each.name} must be a positional argument of a type among {kinds}")
    if any(str(each.type) != "Tensor" or each.alias_info for each in parsed.returns):
        raise UsageError("a kernel's operator can return only new tensors")
    return parsed


def _as_argument(parameter: Any, value: Any) -> Any:
    """A tensor is read-only unless the schema says that it is written. The compiler checks that."""
    if not torch.is_tensor(value) or parameter.is_write:
        return value
    array = as_array(value.contiguous()).view()
    array.flags.writeable = False
    return array
