PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-lowest test-espnet gpu-check lint install

demo: install
	$(BIN)/evomerge demo

# Three test processes keep two cores busy while some wait for Ray. Each one's Ray gets one core, at full priority.
PYTEST := OMP_NUM_THREADS=1 RAY_OVERRIDE_RESOURCES='{"CPU": 1}' RAY_worker_niceness=0 \
	$(BIN)/pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

# The core of the tests, which calls every dependency.
CORE := tests/lower_bounds.py tests/config/test_documents.py tests/config/test_schemas.py tests/cli/test_commands.py \
	tests/store/test_stored_work.py tests/searching/samplers/test_cmaes.py tests/tensors/test_selection.py \
	tests/evaluation/test_counts.py tests/evaluation/test_normalizers.py tests/evaluation/test_pieces.py \
	tests/speech/test_audio.py tests/speech/test_formats.py tests/checkpoints/formats/test_gguf_files.py \
	tests/checkpoints/formats/test_pytorch_files.py tests/evaluators/test_ctc.py \
	tests/evaluators/test_whisper.py::test_whisper_tiny_gives_the_transcripts_of_generate

test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/python -m pytest -q $(CORE)

# ESPnet needs an older torch, so it has an environment of its own.
test-espnet: .venv-espnet/installed
	OMP_NUM_THREADS=1 .venv-espnet/bin/python -m pytest -q tests/espnet

# For a borrowed machine: it takes that machine's own Python and packages, and needs no network, Ray or Optuna.
GPU_RESULT ?= gpu-check.json
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu-check .
	PYTHONPATH=build/gpu-check:$$PYTHONPATH $(PYTHON) -m experiments.gpu.check $(GPU_RESULT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("evomerge needs Python 3.11 or newer. Try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev,granite]'
	@# PyPI's torchaudio needs a CUDA build of torch, but only for compiled parts that Granite's features do not use.
	$(BIN)/python -c 'import torchaudio' 2>/dev/null || rm .venv/lib/*/site-packages/torchaudio/lib/*.so
	touch $@

# Every dependency at its lower bound, beside current test tools.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install uv
	.venv-lowest/bin/uv pip install --python .venv-lowest --upgrade --resolution lowest-direct --editable .
	.venv-lowest/bin/uv pip install --python .venv-lowest hypothesis jsonschema peft pytest
	touch $@

.venv-espnet/installed: pyproject.toml tests/espnet/constraints.txt
	$(PYTHON) -m venv .venv-espnet
	.venv-espnet/bin/pip install --constraint tests/espnet/constraints.txt --editable '.[espnet]' hypothesis pytest
	touch $@
