# The demo's study, and a template for your own. Paths are relative to this file.
# The speech is synthetic: three text-to-speech voices, each through its own noisy channel.

base_model: openai/whisper-tiny    # a hub id or a folder: the model that the others were tuned from

models:                            # full checkpoints or LoRA adapters
  pharmacy: data/experts/pharmacy
  radio: data/experts/radio
  birding: data/experts/birding

domains:                           # dev sets steer the search; test sets are decoded once the winner is fixed
  pharmacy: {dev: data/pharmacy/dev.jsonl, test: data/pharmacy/test.jsonl, language: en}
  radio: {dev: data/radio/dev.jsonl, test: data/radio/test.jsonl, language: en}
  birding: {dev: data/birding/dev.jsonl, test: data/birding/test.jsonl, language: en}
  # A domain that must not get worse than the base by more than one point:
  # general: {dev: general/dev.jsonl, language: en, weight: 0, max_regression: 0.01}

evaluator: {normalizer: plain, max_new_tokens: 64}

# This is sized for a few minutes. For real work, write `search: {minutes: 30}` instead.
search: {trials: 20, sample: 12, refit: false}
