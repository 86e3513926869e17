"""The README's picture: each method's accuracy beside that of the weights it started from."""

import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from PIL import Image

Scores = dict[str, dict[str, list[float]]]  # by panel and method, for each seed
CONTROL = "no-pretrain"


def is_current(scores: Scores, path: Path) -> bool:
    """The file names the scores that it shows, since its pixels differ between versions of matplotlib."""
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get("Description") == json.dumps(scores)


def draw(scores: Scores, path: Path) -> None:
    methods = [method for method in next(iter(scores.values())) if method != CONTROL][::-1]
    figure = Figure((8, 1.2 + 0.26 * len(methods)), layout="constrained")
    gains = [score - fmean(own[CONTROL]) for own in scores.values() for method in methods for score in own[method]]
    figure.get_layout_engine().set(wspace=0.06)
    figure.supxlabel("Accuracy on the unseen PACS domain, in per cent. Each dot is a seed.", fontsize=9)
    for axes, (title, own) in zip(figure.subplots(1, len(scores), sharey=True), scores.items(), strict=True):
        start = fmean(own[CONTROL])
        axes.barh(methods, [fmean(own[method]) - start for method in methods], 0.6, start, color="#9ecae1")
        for method in methods:
            axes.plot(own[method], [method] * len(own[method]), "o", markersize=3.5, color="#08519c")
        axes.set_xlim(start + min(0, *gains) - 0.5, start + max(0, *gains) + 0.5)  # so that all bars have one scale
        axes.axvline(start, color="black", linewidth=1)
        axes.set_title(f"{title}\nBars start at no pretraining: {start:.1f}", fontsize=9)
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=130, metadata={"Description": json.dumps(scores)})
