"""From a data set's name and the user's `--data` to its index."""

import os
from pathlib import Path

from udg_bench.data import demo, pacs, pacs_download
from udg_bench.data.dataset import Dataset
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


def load_dataset(name: str, data: str | Path | None, cache: Cache, progress: Progress, download: bool) -> Dataset:
    """Without `download`, an absent PACS gives an outline that has its counts and no images."""
    if name == "demo":
        return demo.load(cache)
    if folder := data or os.environ.get("UDG_BENCH_DATA"):
        folder, origin = Path(folder).expanduser(), "--data" if data else "UDG_BENCH_DATA"
        if not folder.is_dir():
            raise UserError(f"{folder} (from {origin}) {'is not a folder' if folder.exists() else 'does not exist'}.")
        root = pacs.locate(folder)
        if root is None:
            raise UserError(
                f"No PACS in {folder} (from {origin}): expected {pacs.LAYOUT} in it or a few levels below, with the "
                f"domains photo, art_painting, cartoon and sketch. Without {origin}, udg-bench downloads a copy."
            )
        return pacs.load(root)
    if not download and not pacs_download.downloaded(cache):
        progress.note("PACS is not here yet: the run would first download it (about 190 MB), unless given --data.")
        return pacs.outline()
    return pacs.load(pacs_download.fetch(cache, progress))
