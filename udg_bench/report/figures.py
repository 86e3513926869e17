"""Drawing figures from arrays, as PNG and PDF."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from udg_bench.errors import UserError
from udg_bench.progress import value_text
from udg_bench.report.stats import Summary
from udg_bench.store.files import check_replaceable, write_whole
from udg_bench.store.records import Tuning

Array = NDArray[Any]
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "pdf.fonttype": 42}
_LEGEND_LIMIT = 20
_CREATOR = "udg-bench plot"
# The metadata that tells our files from a user's. A paper that includes a figure may hold the figure's own too, so
# a PDF must also begin as matplotlib's do.
_SIGNATURES = {
    ".png": rb"tEXtCreator\x00udg-bench plot",
    ".pdf": rb"(?s)\A%PDF-1\.\d\n%\xac\xdc \xab\xba\n.*/Creator \(udg-bench plot\)",
}
_TRIAL_MARKS: dict[str, Any] = {
    "trial": {"marker": "o", "markersize": 4},
    "winner": {"marker": "*", "markersize": 10},
    "default": {"marker": "s", "markersize": 10, "fillstyle": "none"},
    "diverged": {"marker": "x", "markersize": 5},
}


class Point(NamedTuple):
    """Within a pretraining."""

    epochs: float
    tflop: float  # NaN if it was not counted
    accuracy: Summary  # over seeds


def output_files(out: Path) -> list[Path]:
    """The PNG and the PDF. A file of the user's own in either place is refused."""
    stem = out.with_suffix("") if out.suffix.lower() in (".png", ".pdf") else out
    if not stem.name or out.is_dir():
        raise UserError(f"--out names the figure's files, such as {out / 'figure'}; {out} is a folder.")
    files = [stem.with_name(stem.name + suffix) for suffix in _SIGNATURES]
    for file in files:
        check_replaceable(file, _SIGNATURES[file.suffix])
    return files


@contextmanager
def _figure(width: float, height: float, title: str, out: Path) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        figure.suptitle(title, wrap=True, fontsize=8)
        yield figure
        try:
            for file in output_files(out):
                content = io.BytesIO()
                figure.savefig(content, format=file.suffix[1:], dpi=150, metadata={"Creator": _CREATOR})
                write_whole(file, content.getvalue())
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}.") from None


def image_grid(rows: Sequence[str], columns: Sequence[tuple[str, Array]], title: str, out: Path) -> None:
    """Each column is a heading and images (len(rows), 3, H, W) in [0, 1]. An image of NaN leaves a gap."""
    with _figure(max(1.05 * len(columns) + 0.3, 4.5), 1.05 * len(rows) + 0.85, title, out) as figure:
        grid = figure.subplots(len(rows), len(columns), squeeze=False)
        for j, (heading, images) in enumerate(columns):
            grid[0, j].set_title(heading, fontsize=8)
            for axes, image in zip(grid[:, j], images, strict=True):
                axes.set(xticks=[], yticks=[], box_aspect=1, frame_on=bool(np.isfinite(image).all()))
                if axes.get_frame_on():
                    axes.imshow(image.transpose(1, 2, 0).clip(0, 1), interpolation="nearest")
        for axes, name in zip(grid[:, 0], rows, strict=True):
            axes.set_ylabel(name)


def scatter_grid(points: Mapping[str, Array], groupings: Mapping[str, Sequence[str]], title: str, out: Path) -> None:
    """A column for each set of points (N, 2), and a row for each way of colouring them."""
    with _figure(3.1 * len(points) + 1.7, 3.1 * len(groupings) + 0.6, title, out) as figure:
        grid = figure.subplots(len(groupings), len(points), squeeze=False)
        for row, (grouping, names) in zip(grid, groupings.items(), strict=True):
            groups, group_of = np.unique(names, return_inverse=True)
            palette = matplotlib.colormaps["tab10" if len(groups) <= 10 else "tab20" if len(groups) <= 20 else "turbo"]
            colours = palette(np.arange(len(groups)) if len(groups) <= 20 else np.linspace(0, 1, len(groups)))
            for axes, (method, xy) in zip(row, points.items(), strict=True):
                axes.scatter(xy[:, 0], xy[:, 1], s=7, c=colours[group_of], linewidths=0)
                axes.set(xticks=[], yticks=[], title=f"{method}, by {grouping}")
            if len(groups) <= _LEGEND_LIMIT:
                dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
                row[-1].legend(
                    dots, list(groups), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7
                )


def curves(losses: Mapping[str, Mapping[str, Sequence[float]]], title: str, out: Path) -> None:
    """A panel for each method, since their losses share no scale, and a line for each of its runs."""
    across = min(len(losses), 4)
    down = -(-len(losses) // across)
    with _figure(max(3.3 * across, 5), 2.7 * down + 0.5, title, out) as figure:
        for position, (method, runs) in enumerate(losses.items(), 1):
            axes, lines = figure.add_subplot(down, across, position), []
            for values in runs.values():
                window = max(1, len(values) // 100)
                means = np.convolve(values, np.ones(window) / window, mode="valid")
                lines += axes.plot(np.arange(len(means)) + (window + 1) / 2, means, linewidth=1)
            axes.set(title=method, xlabel="step", ylabel="loss (running mean)")
            axes.legend(lines, list(runs), frameon=False, fontsize=7)


def progress(lines: Mapping[str, Mapping[str, Sequence[Point]]], title: str, out: Path) -> None:
    """A row for each way of scoring, against epochs and against work. A method that does not pretrain is a level."""
    names = list(dict.fromkeys(name for own in lines.values() for name in own))
    drawn = {}
    with _figure(7, 2.4 * len(lines) + 1.0, title, out) as figure:
        grid = figure.subplots(len(lines), 2, squeeze=False, sharex="col", sharey="row")
        for (by_epochs, by_work), (scoring, own) in zip(grid, lines.items(), strict=True):
            by_epochs.set_ylabel(f"{scoring}\naccuracy (%)")
            for name, points in own.items():
                colour = f"C{names.index(name)}"
                drawn[name] = _along(by_epochs, [point.epochs for point in points], points, colour)
                _along(by_work, [point.tflop for point in points], points, colour)
        grid[-1, 0].set(xlabel="epochs", xlim=(0, None))
        grid[-1, 1].set(xlabel="TFLOP", xlim=(0, None))
        figure.legend(list(drawn.values()), list(drawn), loc="outside lower center", ncols=4, frameon=False)


def _along(axes: Axes, places: Sequence[float], points: Sequence[Point], colour: str) -> Line2D:
    """The bars are one standard deviation over seeds."""
    means = [point.accuracy.mean for point in points]
    if not points[-1].epochs:
        return axes.axhline(means[0], color=colour, linestyle="--", linewidth=1)
    deviations = [point.accuracy.std or 0 for point in points]
    return axes.errorbar(places, means, deviations, color=colour, marker="o", markersize=3, linewidth=1).lines[0]


def confusion_grid(counts: Mapping[str, Mapping[str, Array]], classes: Sequence[str], title: str, out: Path) -> None:
    """A row for each method and a column for each target. Each matrix has a row for each true class."""
    targets, n = list(next(iter(counts.values()))), len(classes)
    side = min(max(0.3 * n, 2.0), 9) + 0.4
    with _figure(max(side * len(targets) + 1.0, 5), side * len(counts) + 1.3, title, out) as figure:
        grid = figure.subplots(len(counts), len(targets), squeeze=False, sharex=True, sharey=True)
        for row, (method, matrices) in zip(grid, counts.items(), strict=True):
            for axes, target in zip(row, targets, strict=True):
                totals = matrices[target].sum(axis=1, keepdims=True)
                shares = 100 * matrices[target] / np.where(totals, totals, np.nan)
                axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
                axes.set_title(f"{method}\n{target}: {100 * matrices[target].trace() / totals.sum():.1f}", fontsize=8)
                axes.set_xticks(range(n), classes, rotation=90, fontsize=min(7, 400 / n))
                axes.set_yticks(range(n), classes, fontsize=min(7, 400 / n))
                for i, j in np.argwhere(shares >= 0.5) if n <= _LEGEND_LIMIT else ():
                    colour = "white" if shares[i, j] > 55 else "black"
                    axes.text(j, i, f"{shares[i, j]:.0f}", ha="center", va="center", fontsize=7, color=colour)
        figure.supxlabel("predicted class", fontsize=9)
        figure.supylabel("true class", fontsize=9)


def trials_grid(searches: Mapping[str, Mapping[str, Tuning]], title: str, out: Path) -> None:
    """A row for each kind of search, with a panel for each setting that it varied and a colour for each target."""
    targets = list(dict.fromkeys(target for own in searches.values() for target in own))
    colours = {target: f"C{number}" for number, target in enumerate(targets)}
    across = max(len(tuning.space) for own in searches.values() for tuning in own.values())
    with _figure(max(2.1 * across + 0.7, 6), 1.8 * len(searches) + 1.0, title, out) as figure:
        grid = figure.subplots(len(searches), across, squeeze=False, sharey="row")
        for row, (name, own) in zip(grid, searches.items(), strict=True):
            space = next(iter(own.values())).space
            row[0].set_ylabel(f"{name}\nscore (%)", fontsize=8)
            for axes, key in zip(row, space, strict=False):
                _trials(axes, key, space[key], {colours[target]: tuning for target, tuning in own.items()})
            for axes in row[len(space) :]:
                axes.set_axis_off()
        marks = {name: Line2D([], [], linestyle="", color="black", **style) for name, style in _TRIAL_MARKS.items()}
        marks.pop("trial")
        dots = [Line2D([], [], linestyle="", color=colour, **_TRIAL_MARKS["trial"]) for colour in colours.values()]
        figure.legend(
            [*dots, *marks.values()],
            [*targets, *marks],
            loc="outside lower center",
            ncols=min(7, 2 * across + 2),
            frameon=False,
        )


def _trials(axes: Axes, key: str, tried: Mapping[str, Any], by_colour: Mapping[str, Tuning]) -> None:
    """A range is drawn on the scale that it was sampled on, and shaded. Listed values are spaced evenly."""
    values = [trial.settings[key] for tuning in by_colour.values() for trial in tuning.history]
    listed = list(dict.fromkeys(map(value_text, [*tried["values"], *values]))) if "values" in tried else []

    def position(value: Any) -> float:
        if listed or value is None:
            return listed.index(value_text(value)) if listed else math.nan
        value = 1 - value if tried["from_one"] else value
        scaled = (math.log(value) if value > 0 else math.nan) if tried["log"] else value
        return float(-scaled if tried["from_one"] else scaled)

    for colour, tuning in by_colour.items():
        for number, trial in enumerate(tuning.history, 1):
            x = position(trial.settings[key])
            if trial.score is None:
                axes.plot(x, 0.04, color=colour, transform=axes.get_xaxis_transform(), **_TRIAL_MARKS["diverged"])
                continue
            marks = ["winner" if number == tuning.winner else "trial"]
            if number == 1:
                marks.append("default")
            for mark in marks:
                axes.plot(x, trial.score, color=colour, **_TRIAL_MARKS[mark])
    if listed:
        axes.set_xticks(range(len(listed)), [text[:20] for text in listed])
        axes.set_xlim(-0.5, len(listed) - 0.5)
    else:
        axes.axvspan(position(tried["low"]), position(tried["high"]), color="0.94", zorder=0)
        ticks = [tried["low"], tried["high"]]
        ticks += [
            v
            for v in values[:1]
            if 0.25 < (position(v) - position(ticks[0])) / (position(ticks[1]) - position(ticks[0])) < 0.75
        ]
        axes.set_xticks(list(map(position, ticks)), [f"{tick:g}" for tick in ticks])
    axes.set_xlabel(f"{key} (log scale)" if tried.get("log") else key, fontsize=8)
    axes.tick_params(labelsize=7)
    axes.margins(0.08, 0.15)
