# Each target sets up its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extra for the NVIDIA driver here, if there is one. CUDA 13 cannot compile for a card below
# compute capability 7.5, whatever the driver supports.
DRIVER_CUDA = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\(1[23]\)\..*/cuda\1/p')
PRE_TURING_CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^([0-6]\.|7\.[0-4])')
CUDA ?= $(and $(DRIVER_CUDA),$(if $(PRE_TURING_CARDS),cuda12,$(DRIVER_CUDA)))

.PHONY: demo test lint docs schema

demo: $(VENV)/.installed
	$(BIN)/caffe-lite demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/api_reference.py

schema: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Icaffe_lite/proto \
		--descriptor_set_out=caffe_lite/proto/schema.binpb caffe.proto stored.proto

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[test,lint,$(or $(CUDA),emulation)]'
	touch $@
