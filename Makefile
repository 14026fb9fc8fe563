# `make demo` and `make test` each set up all that they need on Debian or Ubuntu.
PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
CORES := $(shell nproc)
SYSTEM_PACKAGES := g++ git pkg-config libopencv-dev libturbojpeg0-dev python3-dev python3-venv

.PHONY: setup demo test test-scaling lint gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml
	dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1 || { $(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(SYSTEM_PACKAGES); }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.14.1 torchvision==0.29.1
	$(BIN)/pip install --quiet --editable '.[ffcv,deepspeed,tune,slurm,onnx,timm,trackers,dev]'
	touch $@

# Left alone, `accelerate launch` gives a process one thread.
demo: setup
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		--num_cpu_threads_per_process $(CORES) engine/run.py recipes/digits.yaml $(ARGS)

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# Every engine on 1, 2 and 4 ranks, and 30 kills, with their figures.
test-scaling: setup
	ONWARD_EXHAUSTIVE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -rP tests/test_ranks*.py tests/test_collectives.py tests/test_resume.py $(ARGS)

# mypy and import-linter cannot follow an editable install's mapping of folders, so they read a real one.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	MYPYPATH=build/installed $(BIN)/mypy -p onward
	PYTHONPATH=build/installed $(BIN)/lint-imports --no-cache

# No set-up and no network: this checkout is tried with the libraries that the machine has.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	rm -rf build
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/installed .
	PYTHONPATH=$(CURDIR)/build/installed$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m onward.tools.gpu_check $(ARGS)
