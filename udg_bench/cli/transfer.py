"""`udg-bench export` and `udg-bench embed`."""

from pathlib import Path

import click

from udg_bench.cli import options

_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("encoder")
@click.option("--out", required=True, type=_PATH, metavar="DIR", help="Gets model.safetensors and config.json.")
@options.cache
def export(encoder: str, out: Path, cache: str | None) -> None:
    """Write an encoder as a folder that plain timm loads.

    ENCODER is a record's file, or the start of its encoder_id.
    """
    from udg_bench.runner import transfer
    from udg_bench.store.cache import Cache

    found = transfer.find_encoder(encoder, Cache(cache))
    transfer.export(found, out)
    eps = found.spec.norm_eps  # timm's config.json cannot hold it
    extra = "" if eps is None else f", norm_layer=functools.partial(torch.nn.LayerNorm, eps={eps!r})"
    click.echo(f"Wrote {found.spec.name} to {out}. Load it with:")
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
    from udg_bench.cli.terminal import Terminal
    from udg_bench.engine.device import Device
    from udg_bench.runner import transfer
    from udg_bench.store.cache import Cache

    found = transfer.find_encoder(encoder, Cache(cache)).to(Device.choose(device).where)
    count = transfer.embed_folder(found, images, out, Terminal())
    click.echo(f"Wrote {count:,} x {found.width} features to {out}.")
