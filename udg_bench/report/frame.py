"""Records as a DataFrame."""

from collections.abc import Sequence

import pandas as pd

from udg_bench.store.records import Record

_FIRST = ["method", "variant", "target", "label_fraction", "evaluator", "seed", "accuracy", "source_val_accuracy"]


def to_frame(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each record, with the fields that are read most often first."""
    frame = pd.DataFrame(list(records))
    return frame.reindex(columns=[*_FIRST, *(name for name in frame.columns if name not in _FIRST)])
