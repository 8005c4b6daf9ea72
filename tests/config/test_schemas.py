import json
import re

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from ruamel.yaml import YAML

import evomerge
from evomerge import InputError, Recipe
from evomerge.config.documents import read_yaml
from evomerge.study.file import Study
from tiny import DEMO, ROOT, SHARED, needs_shared

READERS = {"study": Study, "recipe": Recipe}
LEAST = {
    "study": {"base_model": "base", "models": {"a": "a"}, "domains": {"a": {"dev": "dev.jsonl"}}},
    "recipe": {"merge_method": "ties", "base_model": "base", "parameters": {"weight": 1}, "models": ["a"]},
}


@pytest.fixture(scope="module")
def schemas():
    return {kind: json.loads(json.dumps(evomerge.schema(kind))) for kind in READERS}


def parsed(text):
    return YAML(typ="safe", pure=True).load(text)


def faults(schema, content):
    """Editors go by an old draft."""
    old, new = (
        [e.message for e in draft(schema).iter_errors(content)] for draft in (Draft7Validator, Draft202012Validator)
    )
    assert bool(old) == bool(new)
    return new


def is_read(kind, content):
    try:
        return bool(READERS[kind].parse(content))
    except InputError:
        return False


def parts(schema):
    if isinstance(schema, dict):
        yield schema
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from parts(inner)


@pytest.mark.parametrize("kind", READERS)
def test_a_schema_is_sound_describes_every_key_and_names_no_host(kind, schemas, cli):
    Draft7Validator.check_schema(schema := schemas[kind])
    keys = [item for part in parts(schema) for item in part.get("properties", {}).items()]
    assert [key for key, field in keys if not field.get("description")] == []
    offered = {part["const"]: part.get("description") for part in parts(schema) if "const" in part}
    assert all(offered[method.name] == method.summary for method in evomerge.methods())
    status, out, _ = cli("schema", kind)
    assert (status, json.loads(out)) == (0, schema) and "://" not in out


def test_an_unknown_kind_is_refused(cli):
    assert cli("schema", "studdy") == (2, "", "error: there is no schema for 'studdy'. Did you mean 'study'?\n")


def test_a_plug_in_s_method_is_offered():
    [method] = evomerge.load_methods(ROOT / "tests" / "median_method.py")
    try:
        assert faults(evomerge.schema("recipe"), {"merge_method": method.name, "models": ["a"]}) == []
    finally:
        evomerge.unload_method(method.name)


def test_the_examples_in_the_docs_and_the_demo_are_valid(schemas):
    """An example may be a part of a file. One with plug-ins has names that the plain schema does not know."""
    examples = [(DEMO, (DEMO / "study.yaml").read_text())]
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        examples += [(page, text) for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len(examples) > 10
    for page, text in examples:
        found = [faults(schemas[kind], LEAST[kind] | parsed(text)) for kind in READERS]
        assert not all(found) or "plugins:" in text or "kind: RayJob" in text, (page, found)


@needs_shared
def test_the_reference_study_and_merges_are_valid(schemas):
    assert faults(schemas["study"], read_yaml(SHARED / "speech" / "study.yaml")) == []
    for case in json.loads((SHARED / "golden" / "cases.json").read_text()).values():
        own = {name: value for name, value in case["parameters"].items() if isinstance(value, list)}
        models = [{"model": m, "parameters": {k: v[n] for k, v in own.items()}} for n, m in enumerate(case["models"])]
        shared = {name: value for name, value in case["parameters"].items() if name not in own}
        recipe = {"merge_method": case["method"], "base_model": case["base"], "parameters": shared, "models": models}
        assert faults(schemas["recipe"], recipe) == []


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("study", "models: {a: 7, b: {path: b, calibration: b.jsonl}, c: {path: c, calibration: [x, {path: y}]}}"),
        ("study", "models: {a: {path: a, calibration: {audio: a.jsonl, language: fr, clips: 4}}}"),
        ("study", "{baselines: 'soup, ties', plugins: own.py, device: CPU, out_dtype: torch.Float16, reference: }"),
        ("study", "{baselines: [soup, {joint: models/joint}], plugins: [own.py], search: , evaluator: }"),
        ("study", "baselines: {soup: , joint: models/joint}"),
        ("study", "space: {modules: 'encoder, decoder', methods: all}"),
        ("study", "space: {modules: [encoder.mlp], methods: [TIES, linear], kind: per_module}"),
        ("study", "space: {methods: [all]}"),
        ("study", "space: {methods: 'ties linear'}"),
        ("study", "search: {trials: '5', minutes: 1e1, refit: no, screening: Exact, seed: }"),
        ("study", "domains: {a: {dev: a, metric: CER, normalizer: 'own.py:clean', language: no}}"),
        ("study", "evaluator: {normalizer: English, command: [decode, --beam, 4], decoding: {any: [thing]}}"),
        ("recipe", "{merge_method: TIES, dtype: torch.float16, models: [a, 7, {model: b, lora: c}]}"),
        ("recipe", "base_model: {model: {path: a/b, revision: main}, lora: {path: c/d}}"),
        ("recipe", "parameters: {weight: [0.1, '1e-3'], normalize: off, density: {filter: fc1, value: 0.5}}"),
        ("recipe", "parameters: {weight: [{filter: '*', value: [0, 1]}, {value: 1}], int8_mask: true}"),
        ("recipe", "{models: , slices: [{sources: [{model: a, lora: b, layer_range: [0, 2]}]}]}"),
        ("recipe", "{models: , modules: {default: {models: [a]}, decoder.mlp: {merge_method: linear, models: [b]}}}"),
        ("recipe", "tokenizer: {tokens: {a: , b: {source: m}, c: {source: {kind: zero}}}}"),
        ("recipe", "tokenizer: {source: base, tokens: {a: {source: {model: m, lora: n}, force: true}}}"),
        ("recipe", "{tokenizer_source: union, match_layers: Similarity, pad_widths: yes}"),
        ("recipe", "{merge_method: regmean, models: [{model: a, calibration: a.safetensors}]}"),
        ("recipe", "refit: {teachers: [{model: a, audio: a.jsonl}, {model: b, audio: [{path: b, language: fr}]}]}"),
    ],
)
def test_a_shorthand_that_the_reader_takes_is_valid(kind, text, schemas):
    assert faults(schemas[kind], content := LEAST[kind] | parsed(text)) == []
    assert is_read(kind, content)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("study", "serach: {trials: 5}"),
        ("study", "search: {trails: 5}"),
        ("study", "search: {trials: 0}"),
        ("study", "search: {trials: many}"),
        ("study", "search: {sampler: cma}"),
        ("study", "base_model: "),
        ("study", "models: {}"),
        ("study", "models: {a: {path: a, calibration: {audoi: a}}}"),
        ("study", "domains: {a: {dev: a, tset: b}}"),
        ("study", "domains: {a: {dev: a, test: }}"),
        ("study", "domains: {a: {dev: a, metric: wre}}"),
        ("study", "evaluator: {normalizer: plian}"),
        ("study", "evaluator: {command: python decode.py}"),
        ("study", "space: {methods: [dare-ties]}"),
        ("study", "space: {methods: dare-ties}"),
        ("study", "space: {modules: [encodr]}"),
        ("recipe", "merge_method: dare-ties"),
        ("recipe", "dtype: fp16"),
        ("recipe", "parameters: {weight: 1, densty: 0.5}"),
        ("recipe", "parameters: {weight: '0,5'}"),
        ("recipe", "parameters: {weight: [{filtre: a, value: 1}]}"),
        ("recipe", "models: []"),
        ("recipe", "models: [{model: a, weight: 1}]"),
        ("recipe", "base_model: {model: a, lroa: b}"),
        ("recipe", "{models: , modules: {encodr: {models: [a]}}}"),
        ("recipe", "tokenizer: {tokens: {a: {sorce: m}}}"),
    ],
)
def test_a_slip_that_the_reader_refuses_is_invalid(kind, text, schemas):
    assert faults(schemas[kind], content := LEAST[kind] | parsed(text))
    assert not is_read(kind, content)
