"""Markdown tables for the docs, and the targets, which only the benchmarks' own output shows."""


class Targets:
    """Collects each figure that has a target, and whether the figure meets it."""

    def __init__(self):
        self._rows = []

    def __str__(self):
        return table(["Figure", "Measured", "Target", ""], self._rows) if self._rows else ""

    def check(self, name, text, target, is_met):
        """Record a figure that is already formatted, and return it."""
        self._rows.append([name, text, target, "met" if is_met else "MISSED"])
        return text

    def at_least(self, name, value, target, form="{:.2f}"):
        """Record a number, and return it formatted. A `target` of None records nothing."""
        text = form.format(value)
        if target is None:
            return text
        return self.check(name, text, f"at least {form.format(target)}", value >= target)

    def under(self, name, value, target, form="{:.2f}"):
        return self.check(name, form.format(value), f"under {form.format(target)}", value < target)


def microseconds(us):
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 100 else f"{us:,.0f}"


def table(heading, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])
