"""Interleaves measurements, so that a change in the machine's speed affects all of them equally."""


def in_turns(items, rounds):
    """Yield each item once per round. The list is rotated in place, so the first item varies."""
    for _ in range(rounds):
        items.append(items.pop(0))
        yield from items
