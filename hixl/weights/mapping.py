"""Applies a mapping: finds the rule for a reader's tensor, and the blocks that the rule selects."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hixl.errors import UsageError
from hixl.weights.blocks import Tensor, concatenate
from hixl.weights.rules import Concat, Rule, Select, Split, Stack, Transpose

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)


class NotPublishedError(UsageError):
    """A rule names a tensor that the version lacks. The message is that name."""


class Rules(NamedTuple):
    """The `mapping` and `ignore` of a load, in a form that can be hashed."""

    mapping: tuple[tuple[str, Rule], ...]
    ignore: tuple[str, ...]

    @classmethod
    def check(cls, mapping: Any, ignore: Any) -> "Rules":
        mapping = {} if mapping is None else mapping
        if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
            raise UsageError("mapping must be a dict of the reader's names and their rules")
        is_list = isinstance(ignore, Collection) and not isinstance(ignore, str)
        if not is_list or not all(isinstance(key, str) for key in ignore):
            raise UsageError("ignore must be a list of names")
        try:
            hash(rules := cls(tuple(mapping.items()), tuple(ignore)))
        except TypeError as error:
            raise UsageError(f"a rule must be a name, or such as Concat: {error}") from None
        return rules


class Mapper:
    """Finds tensors. `used` collects the published tensors that they are made of."""

    def __init__(self, published: Mapping[str, Tensor], rules: Rules) -> None:
        self._published = published
        self._rules = [(_compile(pattern), rule) for pattern, rule in rules.mapping]
        self._ignored = [_compile(pattern) for pattern in rules.ignore]
        self.used: set[str] = set()

    def is_ignored(self, name: str) -> bool:
        return any(pattern.fullmatch(name) for pattern in self._ignored)

    def find(self, name: str) -> Tensor:
        """Apply the first rule that matches. Without one, take the tensor of the same name."""
        for pattern, rule in self._rules:
            if match := pattern.fullmatch(name):
                return self._evaluate(rule, match.groupdict())
        return self._take(name)

    def _take(self, name: str) -> Tensor:
        if name not in self._published:
            raise NotPublishedError(name)
        self.used.add(name)
        return self._published[name]

    def _evaluate(self, rule: Rule, values: Mapping[str, str]) -> Tensor:
        match rule:
            case str():
                return self._take(_fill(rule, values))
            case Concat(sources, dim, interleave) if sources:
                tensors = [self._evaluate(source, values) for source in sources]
                dim = _check_index(dim, len(tensors[0].shape), "dim")
                _check_same_shapes(tensors, dim)
                cut = [_split(tensor, interleave, dim) for tensor in tensors]
                return concatenate([x for same in zip(*cut, strict=True) for x in same], dim)
            case Stack(source, over, dim):
                tensors = self._numbered(source, over, values)
                _check_same_shapes(tensors, None)
                dims: list[int | None] = list(range(len(tensors[0].shape)))
                dims.insert(dim := _check_index(dim, len(dims) + 1, "dim"), None)
                return concatenate([tensor.with_dims(dims) for tensor in tensors], dim)
            case Split(source, parts, index, dim):
                tensor = self._evaluate(source, values)
                tensors = _split(tensor, parts, _check_index(dim, len(tensor.shape), "dim"))
                return tensors[_check_index(_number(index, values), len(tensors), "index")]
            case Select(source, index, dim):
                tensor = self._evaluate(source, values)
                dim = _check_index(dim, len(tensor.shape), "dim")
                index = _check_index(_number(index, values), tensor.shape[dim], "index")
                others = [each for each in range(len(tensor.shape)) if each != dim]
                return tensor.narrow(dim, index, 1).with_dims(others)
            case Transpose(source):
                tensor = self._evaluate(source, values)
                if (ndim := len(tensor.shape)) < 2:
                    raise UsageError(f"Transpose needs 2 dimensions, not {list(tensor.shape)}")
                return tensor.with_dims([*range(ndim - 2), ndim - 1, ndim - 2])
        raise UsageError(f"{rule!r:.100} is not a rule")

    def _numbered(self, source: Rule, over: str, values: Mapping[str, str]) -> list[Tensor]:
        if f"{{{over}}}" not in repr(source):
            raise UsageError(f"the source of a Stack has no placeholder {{{over}}}")
        tensors, used = [], self.used
        for number in itertools.count():
            self.used = set()
            try:
                tensors.append(self._evaluate(source, {**values, over: str(number)}))
            except NotPublishedError:
                if self.used or not tensors:  # only a part of this one is published
                    raise
                break
            finally:
                self.used = used = used | self.used
        return tensors


def _compile(pattern: str) -> re.Pattern[str]:
    """A placeholder matches any text, dots included."""
    pieces, seen = _PLACEHOLDER.split(pattern), set()
    pieces[::2] = map(re.escape, pieces[::2])
    for position in range(1, len(pieces), 2):
        name = pieces[position]
        pieces[position] = f"(?P={name})" if name in seen else f"(?P<{name}>.+?)"
        seen.add(name)
    return re.compile("".join(pieces))


def _fill(text: str, values: Mapping[str, str]) -> str:
    try:
        return _PLACEHOLDER.sub(lambda match: values[match[1]], text)
    except KeyError as error:
        raise UsageError(f"the placeholder {{{error.args[0]}}} in {text!r} has no value") from None


def _number(index: int | str, values: Mapping[str, str]) -> int | str:
    text = _fill(index, values) if isinstance(index, str) else None
    return index if text is None else int(text) if text.isdecimal() else text


def _check_index(index: object, length: int, what: str) -> int:
    if not isinstance(index, int) or not -length <= index < length:
        raise UsageError(f"{what} must be an integer below {length}, not {index!r}")
    return index % length


def _check_same_shapes(tensors: list[Tensor], except_dim: int | None) -> None:
    shapes = {tensor.shape: None for tensor in tensors}
    if len({tuple(0 if i == except_dim else n for i, n in enumerate(x)) for x in shapes}) > 1:
        raise UsageError(f"cannot join the shapes {', '.join(str(list(x)) for x in shapes)}")


def _split(tensor: Tensor, parts: int | tuple[int, ...], dim: int) -> list[Tensor]:
    length = tensor.shape[dim]
    is_count = isinstance(parts, int) and 0 < parts <= max(length, 1)
    lengths: Any = (length // parts,) * parts if isinstance(parts, int) and is_count else parts
    is_list = isinstance(lengths, tuple) and all(isinstance(n, int) and n >= 0 for n in lengths)
    if not is_list or sum(lengths) != length:
        raise UsageError(f"cannot cut a dimension of length {length} into {parts!r} parts")
    starts = itertools.accumulate(lengths, initial=0)
    return [tensor.narrow(dim, start, n) for start, n in zip(starts, lengths, strict=False)]
