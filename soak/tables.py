"""Tables that read well in a terminal, and are Markdown too."""


def table(heading, rows):
    cells = [[f"{it:,}" if isinstance(it, int) else it for it in row] for row in [heading, *rows]]
    first, *widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
