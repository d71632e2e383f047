"""Draws docs/speed.svg from the table of stage 3 in docs/performance.md."""

import os
from pathlib import Path

_SYSTEMS = {
    "shardline-3": "Shardline, shared memory",
    "shardline-gloo-3": "Shardline, over Gloo",
    "ddp": "DDP, not sharded",
    "fsdp2-3": "FSDP2",
    "deepspeed-3": "DeepSpeed",
}
# Each has a title, a column of the table, and where it starts.
_PANELS = (("Seconds for a step", 1, 190), ("MiB over both ranks", 4, 490))
_LONGEST_BAR, _ROW = 220, 28


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{text}</text>'


def chart(page: str) -> str:
    table = page.partition("# Stage 3\n")[2].partition("\n#")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()]
    cells = {row[0]: row for row in rows if row and row[0] in _SYSTEMS}
    height = 50 + _ROW * len(_SYSTEMS)
    size = f'width="780" height="{height}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        *(_text(10, 54 + _ROW * i, name) for i, name in enumerate(_SYSTEMS.values())),
    ]
    for title, column, left in _PANELS:
        labels = [cells[system][column].split()[0] for system in _SYSTEMS]
        values = [float(label.replace(",", "")) for label in labels]
        parts.append(_text(left, 24, title, ' font-weight="bold"'))
        for i, (system, label, value) in enumerate(zip(_SYSTEMS, labels, values, strict=True)):
            length, top = _LONGEST_BAR * value / max(values), 40 + _ROW * i
            box = f'x="{left}" y="{top}" width="{length:.0f}" height="20"'
            colour = "#0b6bcb" if system.startswith("shardline") else "#9aa5b1"
            parts.append(f'<rect {box} fill="{colour}"/>')
            parts.append(_text(left + length + 6, top + 14, label))
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    docs = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "docs")
    (docs / "speed.svg").write_text(chart((docs / "performance.md").read_text()))
