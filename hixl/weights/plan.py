"""Plans a resharded load: which blocks of a version go where in a reader's tensors.

A plan depends on names and shapes alone, so it is made once and serves all later versions.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from hixl.base.arrays import DType
from hixl.errors import UsageError
from hixl.weights.blocks import Block, Tensor, chunks_of, published_tensors
from hixl.weights.copying import can_cast
from hixl.weights.manifest import Manifest
from hixl.weights.mapping import Mapper, NotPublishedError, Rules
from hixl.weights.modules import Skipped, plain_names, refuse
from hixl.weights.slices import Part, Shape


class Target(NamedTuple):
    """One tensor of the reader."""

    names: tuple[str, ...]  # several if it is tied
    dtype: DType
    shape: Shape  # of the whole tensor
    parts: tuple[Part, ...]


class Plan(NamedTuple):
    blocks: dict[int, list[Block]]  # by the target's number. Boxes are within its local array
    chunks: list[range]  # those that the blocks lie in
    skipped: Skipped


@lru_cache(8)
def plan_load(layout: Manifest, targets: tuple[Target, ...], rules: Rules, strict: bool) -> Plan:
    """Raises a `UsageError` that lists everything that does not fit."""
    published = published_tensors(layout)
    plain = plain_names(published)
    if len(set(plain.values())) < len(plain):
        plain = {name: name for name in published}
    mapper = Mapper({plain[name]: tensor for name, tensor in published.items()}, rules)
    own = plain_names([name for target in targets for name in target.names])

    blocks, problems, missing = {}, list[str](), {}
    for number, target in enumerate(targets):
        name = target.names[0]
        try:
            blocks[number] = _blocks_of(target, _find(mapper, [own[x] for x in target.names]))
        except NotPublishedError as error:
            missing[name] = "" if str(error) == own[name] else f": they lack {str(error)!r}"
        except UsageError as error:
            problems.append(f"{name!r}: {error}")

    used = {tensor for name, tensor in published.items() if plain[name] in mapper.used}
    unexpected = [
        name
        for name, tensor in published.items()
        if plain[name] not in mapper.used
        and not (tensor.blocks and tensor in used)  # tied to a tensor that is used
        and not mapper.is_ignored(plain[name])
    ]
    if strict:
        for name, detail in missing.items():
            problems.append(f"{name!r} is in the model, but not in the weights{detail}")
        problems += [f"{x!r} is in the weights, but not in the model" for x in unexpected]
    if not blocks and not problems:
        problems.append("they have no name in common")
    refuse(problems, "model")
    chunks = chunks_of([block for each in blocks.values() for block in each], layout.num_chunks)
    return Plan(blocks, chunks, Skipped(list(missing), unexpected))


def _find(mapper: Mapper, names: Sequence[str]) -> Tensor:
    """Of several tied names, the weights need only one."""
    found, errors = {}, []
    for name in names:
        try:
            found[mapper.find(name)] = name
        except NotPublishedError as error:
            errors.append(error)
    if len(found) > 1:
        pair = " and ".join(map(repr, found.values()))
        raise UsageError(f"{pair} are tied here, but not in the weights; map them to one tensor")
    if not found:
        raise errors[0]
    return next(iter(found))


def _blocks_of(target: Target, tensor: Tensor) -> list[Block]:
    if tensor.shape != target.shape:
        own, given = list(target.shape), list(tensor.shape)
        raise UsageError(f"its shape is {own}, but the weights give {given}")
    for block in tensor.blocks:
        if not can_cast(block.dtype, target.dtype):
            raise UsageError(f"it is {target.dtype}, to which {block.dtype} is not cast")
    return [
        block.moved(in_array.starts)
        for in_tensor, in_array in target.parts
        for block in tensor.crop(in_tensor).blocks
    ]
