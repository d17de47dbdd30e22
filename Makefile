PYTHON ?= python3
BIN := .venv/bin
# What an install depends on. The C++ is compiled by it.
PROJECT := pyproject.toml setup.py $(wildcard did_megatron/ops/csrc/*)
# Where a wheel puts these folders. The links are for mypy, import-linter and editors; nothing needs them to run.
LINKS := did_megatron/configs did_megatron/data_pipeline did_megatron/launchers

# The GPU stack has environments of its own. Only pyenv reads the variable.
GPU_PYTHON ?= PYENV_VERSION=3.12 python3.12
IMAGE := .venv-gpu/image
REHEARSAL := .venv-gpu/rehearsal
# flash-attn without its CUDA kernels, for which the tests stand in.
FLASH := .venv-gpu/flash-attn
# What a GPU image is assumed to have, besides these packages' own dependencies, Python's headers, g++ and nvcc.
ASSUMED := torch numpy pyyaml safetensors tokenizers tqdm rich packaging psutil einops msgpack py-cpuinfo ninja
# What `did doctor --full` needs beyond that, with pydantic. An image's own filelock may be too old.
CARRIED := megatron-core deepspeed hjson webdataset braceexpand backports.zstd filelock torchao
# Besides the rehearsal's own tests: enough to use each dependency at the other end of its range.
REHEARSED := compiled_layouts full_size fake_gpu simulated_gpu fp8 flash_attn products \
	compat kernels kernel_check bench pinned_curve released_formats \
	tokenizer tokenizer_parity readers sources hub export tracking submit compare \
	transformers_export their_checkpoints scaling_law

.PHONY: demo install test test-slurm test-all rehearse wheelhouse lint docs
.NOTPARALLEL:

# The manual's examples also use data/demo: a smaller text, as bytes and as words.
demo: data/docstrings/train data/docstrings/valid data/demo/train data/demo/valid data/demo/train-words data/demo/valid-words
	$(BIN)/did train docstrings data.train=data/docstrings/train data.valid=data/docstrings/valid
	$(BIN)/did sample runs/docstrings -n 6 --top-p 0.8 --seed 0
	$(BIN)/did sample runs/docstrings -n 3 --top-p 0.8 --seed 0 --infill 'If the ___ is not ___, an exception is raised.'

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-slurm: .venv/.installed-dev
	tests/with-slurm $(BIN)/python -m pytest -m 'slurm and not slow' -n 3 --dist worksteal

test-all: .venv/.installed-dev
	$(BIN)/python -m pytest -m 'not slurm' -n 2 --dist loadfile
	tests/with-slurm $(BIN)/python -m pytest -m slurm -n 3 --dist worksteal

rehearse: $(REHEARSAL)/.installed $(FLASH) wheelhouse
	$(REHEARSAL)/bin/python -m pytest -m 'not slurm and not slow' -n 2 --dist worksteal $(REHEARSED:%=tests/test_%.py)
	.ci/doctor-from-wheelhouse $(IMAGE)

wheelhouse: | $(IMAGE)/bin/pip
	rm -rf wheelhouse build
	$(IMAGE)/bin/pip wheel -q -w wheelhouse -c gpu-stack.txt --no-deps . $(CARRIED)
	$(IMAGE)/bin/pip wheel -q -w wheelhouse -c gpu-stack.txt pydantic
	@du -sh wheelhouse
	@echo 'To install it there: python3 -m pip install --no-index --no-deps wheelhouse/*.whl'

lint: .venv/.installed-dev | $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/.installed
	$(BIN)/python -m did_megatron.launchers.key_reference > docs/recipe-keys.md

data/demo/train data/demo/valid: | .venv/.installed
	$(BIN)/python -m did_megatron.launchers.demo_text data/demo
	$(BIN)/did prepare $@.jsonl --out $@

data/demo/tokenizer: | data/demo/train
	$(BIN)/did tokenizer data/demo/train.jsonl --vocab-size 4096 --out $@

data/demo/%-words: | data/demo/tokenizer
	$(BIN)/did prepare data/demo/$*.jsonl --out $@ --tokenizer data/demo/tokenizer

data/docstrings/tokenizer: | .venv/.installed
	$(BIN)/python -m did_megatron.launchers.demo_text $(@D) docstrings
	$(BIN)/did tokenizer $(@D)/train.jsonl --vocab-size 4096 --out $@

data/docstrings/train data/docstrings/valid: | data/docstrings/tokenizer
	$(BIN)/did prepare $@.jsonl --out $@ --tokenizer $(@D)/tokenizer

$(LINKS):
	ln -s ../$(@F) $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(PROJECT) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: $(PROJECT) | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.installed

$(IMAGE)/bin/pip $(REHEARSAL)/bin/pip:
	$(GPU_PYTHON) -m venv $(@:/bin/pip=)

$(IMAGE)/.installed: gpu-stack.txt | $(IMAGE)/bin/pip
	$(IMAGE)/bin/pip install -c gpu-stack.txt $(ASSUMED)
	touch $@

# It borrows the image's packages, which take 5 GB.
$(REHEARSAL)/.installed: $(PROJECT) $(IMAGE)/.installed | $(REHEARSAL)/bin/pip
	echo '$(CURDIR)/$(IMAGE)/lib/python3.12/site-packages' > $(REHEARSAL)/lib/python3.12/site-packages/image.pth
	$(REHEARSAL)/bin/pip install -c gpu-stack.txt -e '.[fp8]' pytest pytest-xdist
	touch $@

$(FLASH): | $(REHEARSAL)/.installed
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(REHEARSAL)/bin/pip install -c gpu-stack.txt --no-build-isolation --no-deps --target $@ flash-attn
