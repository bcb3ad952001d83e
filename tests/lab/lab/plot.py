"""The plot of failover against cluster size, as SVG."""

import math

WIDTH, HEIGHT = 640, 320
LEFT, RIGHT, TOP, BOTTOM = 56, 600, 44, 270
GRID_SECONDS = 10


def failover_plot(ours: dict[int, float], theirs: dict[int, float]) -> str:
    """Each has the seconds by number of nodes. The sizes go on a logarithmic axis."""
    sizes = sorted(ours | theirs)
    most = math.ceil(max(*ours.values(), *theirs.values()) / GRID_SECONDS) * GRID_SECONDS

    def x(nodes: int) -> float:
        return round(LEFT + 30 + (RIGHT - LEFT - 40) * math.log(nodes / sizes[0], sizes[-1] / sizes[0]), 1)

    def y(seconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * seconds / most, 1)

    def text(at_x: float, at_y: float, words: object, anchor: str = "middle", fill: str = "#444") -> str:
        return f'<text x="{at_x:g}" y="{at_y:g}" text-anchor="{anchor}" fill="{fill}">{words}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    parts.append(text(WIDTH / 2, 20, "Seconds from a crash to a quorate ring, each daemon on its defaults"))
    for mark in range(0, most + 1, GRID_SECONDS):
        parts += [f'<path d="M{LEFT} {y(mark)}H{RIGHT}" stroke="#ddd"/>', text(LEFT - 8, y(mark) + 4, mark, "end")]
    parts += [text(x(nodes), BOTTOM + 18, nodes) for nodes in sizes] + [text(WIDTH / 2, BOTTOM + 38, "nodes")]
    for name, series, colour in (("corosync", theirs, "#b4500f"), ("quorumd", ours, "#1560a8")):
        points = " ".join(f"{x(nodes)},{y(seconds)}" for nodes, seconds in sorted(series.items()))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for nodes, seconds in series.items():
            parts.append(f'<circle cx="{x(nodes)}" cy="{y(seconds)}" r="3.5" fill="{colour}"/>')
            parts.append(text(x(nodes) - 6, y(seconds) - 5, f"{seconds:.1f}", "end", colour))
        parts.append(text(x(sizes[-2]) + 14, y(series[sizes[-2]]) - 8, name, "start", colour))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *parts, "</svg>", ""])
