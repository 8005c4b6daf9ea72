"""Add to a result of `timed_search` what `check` estimates for its study, and how far off that is.

python -m experiments.large.estimates OUT/study.yaml RESULT.json
"""

import argparse
from pathlib import Path

from evomerge.files import read_json
from evomerge.searching.estimates import search_costs
from evomerge.study.loaded import LoadedStudy
from experiments.speed.records import write_result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    result = read_json(args.result)
    estimates, _ = search_costs(LoadedStudy(args.study, {}))
    measured = {
        "time to fix the winner": result["seconds_to_winner"],
        "memory": result["peak_gigabytes"] * 1e9,
        "disk": result["stored_gigabytes"]["run"] * 1e9,
    }
    middles = {one.what: (one.low + one.high) / 2 for one in estimates}
    ratios = {what: round(middles[what] / true, 2) for what, true in measured.items()}
    write_result(args.result, {"estimate over measured": ratios} | result | {"estimate over measured": ratios})
    print(ratios, middles, estimates[0].basis)


if __name__ == "__main__":
    main()
