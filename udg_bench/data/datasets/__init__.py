"""The data sets. Each module here defines one, as a `Definition` called `DATASET`.

`list` and `leaderboard` load them all, so a module imports large libraries only where it uses them.
"""

from udg_bench.config.registry import Registry
from udg_bench.data.definition import Definition

DATASETS: Registry[Definition] = Registry.of_modules("data set", __name__, "DATASET")
