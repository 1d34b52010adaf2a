"""Draws speed.svg from the ratios in performance.md: python docs/draw_chart.py"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
SECTIONS = {
    "Against DeepSpeed's offload": "H100, against DeepSpeed ZeRO-3 offload",
    "A model that fits": "H100, against the transformers loop",
    "On a CPU": "Two CPU cores, against the transformers Trainer",
}


def ratios(heading):
    """The first cell and the ratio of each row in the section's first table."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" *`") for cell in line.strip("|").split("|")] for line in table.splitlines())
    return {row[0].replace("`", ""): float(row[header.index("Ratio")]) for row in rows}


def main():
    groups = {title: ratios(heading) for heading, title in SECTIONS.items()}
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=[len(group) for group in groups.values()])
    for panel, (title, group) in zip(panels, groups.items(), strict=True):
        panel.bar_label(panel.barh(list(group), list(group.values()), color="#2a6f97"), fmt="%.2f×", padding=3)
        panel.axvline(1, color="#999", linewidth=1)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("shoestring's tokens a second over the peer's")
    with matplotlib.rc_context({"svg.hashsalt": "speed", "svg.fonttype": "none"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
