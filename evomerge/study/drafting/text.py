"""A study as commented YAML."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

SCHEMA_NAME = "study.schema.json"

_TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Paths are relative to this file. The lines that are commented out show other choices.

# The model that the others were tuned from.
{base}

# The models to merge. One that is named after a domain is calibrated on that domain's audio.
models:
{models}

# The search minimises the mean error rate on dev. Test sets are decoded only once the winner is fixed.
# A domain with `data` is split into the two, by speaker where speakers are known. `test_share` is 0.5.
# Calibration uses a domain's `train` audio, which needs no transcripts, or else half of dev, which is then not scored.
# A domain may also have a `language`, a `weight` (1), a `metric` (wer or cer) and a `normalizer`.
domains:
{domains}
  # A guard, on which the winner may be at most one point worse than the base:
  # general: {{dev: general/dev.jsonl, test: general/test.jsonl, weight: 0, max_regression: 0.01}}

evaluator:
  normalizer: plain  # or english, basic, none, FILE.py:FUNCTION
{decoding}

# What is searched. `evomerge methods` lists the methods.
# space: {{modules: [encoder], methods: [linear, task_arithmetic, ties]}}

# It stops at whichever limit comes first. The same command with a higher limit goes on.
search:
  trials: 60
  # minutes: 30
  seed: 0
  # objectives: [DOMAIN, DOMAIN]  # to map out the trade-off between them
  # start_from: runs/earlier  # or a recipe file
"""

_COMMAND = """\
  # It runs from this file's folder, with no shell.
  command: {command}
  # timeout: 600  # seconds for one call"""


def study_text(study: Mapping[str, Any]) -> str:
    command = study.get("command")
    decoding = _COMMAND.format(command=_inline(command)) if command else "  # beam_size: 5  # if it has a decoder"
    return _TEMPLATE.format(
        schema=SCHEMA_NAME,
        base=_entries({key: study[key] for key in ("base_model", "reference") if key in study}, ""),
        models=_entries(study["models"], "  "),
        domains=_entries(study["domains"], "  "),
        decoding="  trust_remote_code: true\n" * bool(study.get("trust_remote_code")) + decoding,
    )


def _entries(mapping: Mapping[str, object], indent: str) -> str:
    return "\n".join(f"{indent}{_inline(key)}: {_inline(value)}" for key, value in mapping.items())


def _inline(value: object) -> str:
    """On one line, and quoted wherever YAML would read it as anything else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    yaml = YAML()
    yaml.default_flow_style = True
    yaml.width = 2**30
    text = io.StringIO()
    # Only escapes keep a line break of any kind on one line.
    yaml.dump([value if str(value).isprintable() else DoubleQuotedScalarString(str(value))], text)
    return text.getvalue().strip()[1:-1]
