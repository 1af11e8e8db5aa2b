"""A plain SVG bar chart, for the performance page."""

WIDTH, LABELS, ROW, TOP = 640, 160, 30, 44


def bar_chart(title: str, values: dict[str, float], highlight: str) -> str:
    height, scale = TOP + ROW * len(values) + 10, (WIDTH - LABELS - 60) / max(values.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{title}</text>',
    ]
    for row, (name, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        y, length = TOP + row * ROW, value * scale
        colour = "#1f6feb" if name.startswith(highlight) else "#9aa4af"
        lines += [
            f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.1f}" y="{y + 15}">{value:.1f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
