"""Options that several commands take."""

import click

backbone = click.option(
    "--backbone", metavar="NAME", help="A timm ViT or ResNet, or a sized ViT such as vit_w96_d3_h3_p8."
)
overrides = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change a setting; `udg-bench settings` lists them.",
)
cache = click.option("--cache", metavar="DIR", help="[default: $UDG_BENCH_CACHE, or the user's cache folder]")
plugins = click.option(
    "--plugin", "plugins", metavar="FILE", multiple=True, help="A Python file that registers a method."
)
device = click.option("--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
