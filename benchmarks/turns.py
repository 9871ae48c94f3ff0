"""Interleaving, so that a machine's drift favours nobody."""


def in_turns(entrants, rounds):
    """Each entrant once a round. The list is rotated in place, so nobody always goes first."""
    for _ in range(rounds):
        entrants.append(entrants.pop(0))
        yield from entrants
