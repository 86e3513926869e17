"""`udg-bench plot`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from udg_bench.cli import options
from udg_bench.cli.leaderboard import load_tables, table_options
from udg_bench.errors import UserError, listing

_FROM_RECORDS = {
    "labels": "Draw accuracy against the label fraction, from records.",
    "compute": "Draw the gain over no pretraining against compute, from records.",
    "ablation": "Draw accuracy against the setting that an ablation varies, from records.",
}
_FROM_A_RUN = {
    "stylemix": "Draw DiMAE's style mix of one image per source domain.",
    "reconstruction": "Draw the patches that a masked autoencoder fills in.",
    "tsne": "Draw a t-SNE of the source and target images' features.",
    "curves": "Draw each pretraining's loss and its named terms.",
    "progress": "Draw accuracy during pretraining, at the points of --score-at.",
    "confusion": "Draw a confusion matrix for each method and target.",
    "tuning": "Draw the score of each trial of --tune against each hyperparameter.",
}
_out = click.option(
    "--out", type=click.Path(path_type=Path), metavar="FILE.png", help="A PDF is written beside it. [default: KIND.png]"
)
_columns = options.texts_option("--columns", metavar="A,B", help="Only these columns, in this order.")


@click.group(cls=options.Commands)
def plot() -> None:
    """Draw a figure, as a PNG and a PDF.

    labels, compute and ablation read records, and take the filters of `leaderboard`. The others take the options of
    `run`, and pretrain the encoders that the cache lacks. Their method is dimae unless given.
    """


def _plot_records(kind: str, out: Path | None, **filters: Any) -> None:
    from udg_bench.report import charts
    from udg_bench.report.figures import output_files

    png, pdf = output_files(out or Path(kind))
    tables = load_tables(**filters)
    first_only = kind == "compute" and not (filters["fractions"] or filters["shots"])
    panels = charts.make_charts(kind, tables, first_only)
    omitted = list(dict.fromkeys(name for chart in panels for name in chart.omitted))
    if omitted:
        click.echo(
            f"Warning: points are left out of these rows, which lack scores or a control:{listing(omitted)}", err=True
        )
    charts.draw(kind, panels, png)
    click.echo(f"Wrote {png} and {pdf}.")


def _plot_run(kind: str, out: Path | None, methods: tuple[str, ...], **typed: Any) -> None:
    spec = options.spec(methods=methods or "dimae", **typed)
    if kind == "tuning" and not spec.tune:
        raise UserError("plot tuning draws the trials of a search. Give the run's --tune N.")
    if kind == "progress" and not spec.score_at:
        raise UserError("plot progress draws scores during pretraining. Give the run's --score-at, such as 25,50.")

    from udg_bench.report.console import Terminal
    from udg_bench.report.figures import output_files
    from udg_bench.runner.plan import open_workspace
    from udg_bench.runner.run import plan_run
    from udg_bench.tools.plot import draw

    png, pdf = output_files(out or Path(kind))
    draw(kind, plan_run(spec, open_workspace(spec, Terminal())), png)
    click.echo(f"Wrote {png} and {pdf}.")


for _kind, _help in _FROM_RECORDS.items():
    _options = options.together(_out, table_options, *([] if _kind == "compute" else [_columns]))
    plot.command(_kind, help=_help)(_options(partial(_plot_records, _kind)))
for _kind, _help in _FROM_A_RUN.items():
    _options = options.together(_out, options.pretraining, options.scoring, options.tuning, options.of("score_at"))
    plot.command(_kind, help=_help)(_options(partial(_plot_run, _kind)))
