"""Pin golden values: python tests/golden/pin.py [CASE ...]

It writes the cases that are new, and those whose declared versions changed. It refuses to move any other.
When all cases hold, it pins the files of methods/, nn/ and evaluation/evaluators/ as the shipped ones.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from golden_cases import CASES, VALUES, measure, moved
from tiny import write_tiny

from udg_bench.config import lookup
from udg_bench.config.versions import MACHINERY
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.runner.identity import PINS, present_pins


def versions(case):
    """Those that have been raised."""
    method = lookup.Plugins().methods[CASES[case]["method"]].table.version
    evaluator = EVALUATORS[CASES[case].get("evaluator", "finetune" if case == "erm" else "linear")].version
    return {name: n for name, n in {"method": method, "evaluator": evaluator, **MACHINERY}.items() if n > 1}


def pin(case, data, cache, folder=VALUES):
    """What was done."""
    path, found = folder / f"{case}.json", {"versions": versions(case), **measure(case, data, cache)}
    pinned = json.loads(path.read_text()) if path.exists() else None
    if pinned and pinned["versions"] == found["versions"]:
        names = moved(case, found, pinned)
        return f"REFUSED: {', '.join(names)} moved, and no version was raised" if names else "unchanged"
    path.write_text(json.dumps(found, indent=1) + "\n")
    return "pinned"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        tiny = write_tiny(Path(scratch, "data"))
        done = {case: pin(case, tiny, Path(scratch, "cache")) for case in sys.argv[1:] or CASES}
    print("\n".join(f"{case}: {what}" for case, what in done.items()))
    if any(what.startswith("REFUSED") for what in done.values()):
        sys.exit(1)
    if done.keys() == CASES.keys():
        PINS.write_text(json.dumps(present_pins(), indent=1) + "\n")
