"""Time and peak memory of `evomerge merge` on three dense fine-tunes, beside `mergekit-pytorch`.

python -m experiments.merging.from_files FOLDER RESULT.json [--size small] [--methods NAME ...] [--repeats 3]
"""

import argparse
from importlib.metadata import version
from pathlib import Path

from mergekit.merge_methods.registry import registered_methods

from evomerge.strategies.registry import all_strategies
from experiments.merging.commands import measure, recipe
from experiments.merging.parents import of_hub_model
from experiments.speed.records import processor, write_result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the parents")
    parser.add_argument("result", type=Path)
    parser.add_argument("--size", default="base", help="of Whisper")
    parser.add_argument("--methods", nargs="+", default=[strategy.name for strategy in all_strategies()])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peer-flags", action="append", metavar="'FLAG ...'", help="mergekit is run with each")
    args = parser.parse_args()
    files = of_hub_model(args.size, 3, args.folder.resolve())
    result = {"processor": processor(), "size": args.size, "mergekit": version("mergekit")}
    measure("evomerge", recipe("ties", files))  # The files are then in the system's cache, and the kernels compiled.
    for method in args.methods:
        content, runs = recipe(method, files), {"evomerge": ("evomerge", [])}
        if method in [known.spec.name for known in registered_methods()]:
            runs |= {f"mergekit {flags}".strip(): ("mergekit", flags.split()) for flags in args.peer_flags or [""]}
        result[method] = {
            label: [measure(tool, content, flags) for _ in range(args.repeats)] for label, (tool, flags) in runs.items()
        }
        print(method, result[method], flush=True)
        write_result(args.result, result)


if __name__ == "__main__":
    main()
