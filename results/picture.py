"""The picture of the findings: what each method adds to the weights it started from."""

import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from PIL import Image

Gains = dict[str, dict[str, list[float]]]  # by panel and method, for each seed


def is_current(gains: Gains, path: Path) -> bool:
    """The file names the gains that it shows, since its pixels differ between versions of matplotlib."""
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get("Description") == json.dumps(gains)


def draw(gains: Gains, path: Path) -> None:
    methods = list(next(iter(gains.values())))[::-1]
    figure = Figure((8, 1.2 + 0.26 * len(methods)), layout="constrained")
    figure.get_layout_engine().set(wspace=0.06)
    figure.supxlabel("Points of accuracy that pretraining adds on the unseen domain. Each dot is a seed.", fontsize=9)
    panels = figure.subplots(1, len(gains), sharex=True, sharey=True)
    for axes, (title, own) in zip(panels, gains.items(), strict=True):
        axes.use_sticky_edges = False
        axes.barh(methods, [fmean(own[method]) for method in methods], 0.6, color="#9ecae1")
        for method in methods:
            axes.plot(own[method], [method] * len(own[method]), "o", markersize=3.5, color="#08519c")
        axes.axvline(0, color="black", linewidth=1)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=130, metadata={"Description": json.dumps(gains)})
