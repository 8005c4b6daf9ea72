"""Peak memory of merging ten float16 parents with whisper-large's widths, by every method that takes ten.

python -m experiments.merging.memory FOLDER RESULT.json [--layers 2] [--methods NAME ...]
"""

import argparse
from pathlib import Path

from evomerge.files import read_json
from evomerge.strategies.registry import all_strategies
from experiments.merging.commands import measure, recipe
from experiments.merging.parents import of_large_widths
from experiments.speed.records import write_result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the parents: 4 GB at two layers a stack")
    parser.add_argument("result", type=Path, help="what it already holds is not measured again")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--methods", nargs="+", default=[s.name for s in all_strategies() if not s.model_count])
    args = parser.parse_args()
    files = of_large_widths(args.layers, 10, args.folder.resolve())
    result = read_json(args.result) if args.result.exists() else {}
    for method in args.methods:
        if (key := f"{method}, {args.layers} layers") not in result:
            result[key] = {"own_gigabytes": (figures := measure("evomerge", recipe(method, files)))["own_gigabytes"]}
            print(key, figures, flush=True)
            write_result(args.result, result)


if __name__ == "__main__":
    main()
