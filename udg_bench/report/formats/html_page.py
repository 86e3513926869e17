"""One HTML page that needs no other file and may make no request. Its scripts draw what `page_data` gives them."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from udg_bench.report.formats.page_data import page_data
from udg_bench.report.formats.page_packing import packed
from udg_bench.report.table import Table

_FOLDER = Path(__file__).parent / "page"
_SCRIPTS = ("view.js", "table.js", "charts.js", "details.js", "page.js")


def render(tables: Sequence[Table]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined, keep_trailing_newline=True
    )
    script = '"use strict";\n' + "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    data = json.dumps(packed(page_data(tables)), separators=(",", ":"))
    return environment.get_template("page.html").render(
        data=Markup(data.replace("<", "\\u003c")),  # nothing in it can end its element
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup((_FOLDER / "page.css").read_text(encoding="utf-8")),
    )
