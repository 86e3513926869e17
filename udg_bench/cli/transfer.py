"""`udg-bench export`, `udg-bench embed` and `udg-bench predictions`."""

from pathlib import Path

import click

from udg_bench.cli import options
from udg_bench.protocols.tuning import ORACLE

_PATH = click.Path(path_type=Path)


def _warn_of_oracle(source: str | Path) -> None:
    """What leaves a record no longer says how its settings were chosen."""
    from udg_bench.runner.terminal import Terminal
    from udg_bench.store.results import read_record

    path = Path(source).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        record = read_record(path)
        if record.tuning and record.tuning.rule == ORACLE:
            Terminal().warn(
                f"The oracle rule chose these settings on {record.target}: a score there is an upper bound."
            )


@click.command()
@click.argument("encoder")
@click.option("--out", required=True, type=_PATH, metavar="DIR", help="Gets model.safetensors and config.json.")
@options.cache
def export(encoder: str, out: Path, cache: str | None) -> None:
    """Write an encoder as a folder that plain timm, udg_bench.load_encoder and --init load.

    ENCODER is a record's file, or the start of its encoder_id.
    """
    from udg_bench.store.cache import Cache
    from udg_bench.tools.export import find_encoder, write_export

    found = find_encoder(encoder, Cache(cache))
    write_export(found, out)
    _warn_of_oracle(encoder)
    eps = found.spec.norm_eps  # timm's config.json cannot hold it
    extra = "" if eps is None else f", norm_layer=functools.partial(torch.nn.LayerNorm, eps={eps!r})"
    click.echo(f"Wrote {found.spec.name} to {out}. Load it with:")
    if found.spec.has_conv_stem or found.spec.is_transformers:
        click.echo(f"  udg_bench.load_encoder({str(out)!r})  # timm lacks this backbone")
    else:
        click.echo(f"  timm.create_model({'local-dir:' + str(out)!r}, pretrained=True{extra}).eval()")


@click.command()
@click.argument("encoder")
@click.argument("images", type=_PATH)
@click.option("--out", required=True, type=_PATH, metavar="FILE.npz", help="Gets the arrays `features` and `paths`.")
@options.cache
@options.device
def embed(encoder: str, images: Path, out: Path, cache: str | None, device: str) -> None:
    """Write the features of every image under the folder IMAGES.

    ENCODER is an exported folder, a record's file, or the start of its encoder_id.
    """
    from udg_bench.engine.device import Device
    from udg_bench.runner.terminal import Terminal
    from udg_bench.store.cache import Cache
    from udg_bench.tools.embed import embed_folder
    from udg_bench.tools.export import find_encoder

    found = find_encoder(encoder, Cache(cache)).to(Device.choose(device).where)
    count = embed_folder(found, images, out, Terminal())
    _warn_of_oracle(encoder)
    click.echo(f"Wrote {count:,} x {found.width} features to {out}.")


@click.command()
@click.argument("record", type=_PATH)
@click.option("--out", required=True, type=_PATH, metavar="FILE.csv", help="Gets the columns path, label, prediction.")
@options.cache
def predictions(record: Path, out: Path, cache: str | None) -> None:
    """Write what the classifier of a RECORD's file answered for each image of its target."""
    from udg_bench.store.cache import Cache
    from udg_bench.store.results import read_record
    from udg_bench.tools.predictions import write_predictions

    click.echo(f"Wrote {write_predictions(read_record(record), Cache(cache), out):,} predictions to {out}.")
    _warn_of_oracle(record)
