import json

import pytest
from safetensors.torch import load_file

from tiny import SHARED, merge_tensors, needs_shared


@needs_shared
@pytest.mark.parametrize("name", ["linear", "linear_raw", "slerp", "task_arithmetic", "ties", "ties_raw"])
def test_method_matches_the_reference_implementation(name, tmp_path):
    case = json.loads((SHARED / "golden" / "cases.json").read_text())[name]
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
        assert (merged[key] - tensor).abs().max() / tensor.abs().max() <= 3e-7
