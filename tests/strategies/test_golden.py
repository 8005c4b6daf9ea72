import json

import pytest
from safetensors.torch import load_file

from tiny import SHARED, merge_tensors, needs_shared

_FILE = SHARED / "golden" / "cases.json"
CASES = json.loads(_FILE.read_text()) if _FILE.exists() else {}
TOLERANCES = {"linear": 3e-7, "ties": 3e-7} | dict.fromkeys(["tsv_m", "iso_c", "iso_cts", "pcb"], 1e-4)


@needs_shared
@pytest.mark.parametrize("name", CASES)
def test_method_matches_the_reference_implementation(name, tmp_path):
    case = CASES[name]
    stored = load_file(SHARED / "golden" / "tensors.safetensors")

    def under(prefix):
        return {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}

    merged = merge_tensors(
        tmp_path,
        case["method"],
        [under(f"input/{model}/") for model in case["models"]],
        base=case["base"] and under(f"input/{case['base']}/"),
        per_model={key: value for key, value in case["parameters"].items() if isinstance(value, list)},
        parameters={key: value for key, value in case["parameters"].items() if not isinstance(value, list)},
    )
    expected = under(f"expected/{name}/")
    assert merged.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (merged[key] - tensor).abs().max() / tensor.abs().max() <= TOLERANCES.get(case["method"], 1e-6), key
