"""Markdown tables, in which a figure that misses its target says so."""


def judged(gain, target):
    return marked(f"{gain:.2f}", gain >= target)


def marked(figure, is_met):
    return figure if is_met else f"**{figure}** (missed)"


def microseconds(us):
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 100 else f"{us:,.0f}"


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])
