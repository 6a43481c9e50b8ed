PYTHON ?= python3
# The folder that holds omniglot/ and cifar100/, and the other real sets, for the targets that need them.
DATA ?= ../shared/data
# The `KSHOT_TORCH` of `make gpu-check`. Set it to nothing for a GPU machine that has the wheel in requirements.txt.
GPU_TORCH ?= 2.11.0
# The programs of conda-forge that `.ci/install` provides, for `make test-s3` and `make test-integration`.
export PATH := $(PATH):$(abspath .tools/bin)

# One profile and one set of features for every target, so that libtorch's bindings compile once.
CARGO_FLAGS := --release --workspace --locked
TORCH := .venv/torch.installed
TOOLS := .venv/tools.installed

# `KSHOT_TORCH=2.11.0` builds against that torch wheel and tch 0.24, in place of the wheel in requirements.txt.
OLD_TORCH := .venv/torch-2.11.0
OLD_LOCK := target/torch-2.11.0/Cargo.lock
ifeq ($(KSHOT_TORCH),)
LIBRARIES := $(TORCH)
else ifeq ($(KSHOT_TORCH),2.11.0)
LIBRARIES := $(OLD_TORCH).installed $(OLD_LOCK)
export LIBTORCH := $(abspath $(OLD_TORCH)/torch)
export CARGO_RESOLVER_LOCKFILE_PATH := $(abspath $(OLD_LOCK))
else
$(error KSHOT_TORCH is "$(KSHOT_TORCH)"; set it to 2.11.0, or leave it unset for the version in requirements.txt)
endif

.DELETE_ON_ERROR:
.PHONY: build demo test test-data test-s3 test-integration wheel lint fixtures bench bench-research bench-memory bench-interfaces bench-methods bench-data bench-predict bench-few-label bench-cluster bench-faults bench-dashboard gpu-check gpu-archive

build: $(LIBRARIES)
	cargo build $(CARGO_FLAGS)

demo: build
	rm -rf target/demo
	target/release/kshot run demo --out target/demo

test: build
	cargo test $(CARGO_FLAGS)

test-data: build $(TOOLS)
	KSHOT_PYTHON="$(abspath .venv/bin/python)" KSHOT_DATA="$(abspath $(DATA))" cargo test $(CARGO_FLAGS) --features kshot-tests/real-data --test real_data -- --nocapture --test-threads 1

test-s3: build
	KSHOT_WEED="$$(command -v weed)" cargo test $(CARGO_FLAGS) --features kshot-tests/s3 --test s3

test-integration: build $(TOOLS)
	.venv/bin/pytest $(ARGS)

wheel: build
	.venv/bin/pip wheel --no-deps --wheel-dir target/wheels .

lint: $(TOOLS)
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets --features kshot-tests/real-data,kshot-tests/s3 -- --deny warnings
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/python learn/tests/fixtures/generate.py --check
	.venv/bin/python learn/tests/fixtures/routines.py --check

fixtures: $(TOOLS)
	.venv/bin/python learn/tests/fixtures/generate.py
	.venv/bin/python learn/tests/fixtures/routines.py
	.venv/bin/python data/tests/fixtures/generate.py

bench: build $(TOOLS)
	.venv/bin/python bench/compare.py $(ARGS)

bench-research: build $(TOOLS)
	.venv/bin/python bench/compare_research.py $(ARGS)

bench-memory: build $(TOOLS)
	.venv/bin/python bench/compare_memory.py

bench-interfaces: build $(TOOLS)
	.venv/bin/python bench/compare_interfaces.py

bench-methods: build $(TOOLS)
	.venv/bin/python bench/compare_methods.py $(ARGS)

bench-data: build $(TOOLS)
	.venv/bin/python bench/compare_loading.py "$(DATA)"

bench-predict: build $(TOOLS)
	PYTHONPATH=python .venv/bin/python bench/compare_prediction.py "$(DATA)"

bench-few-label: build $(TOOLS)
	.venv/bin/python bench/compare_few_label.py "$(DATA)" $(ARGS)

bench-cluster: build $(TOOLS)
	.venv/bin/python bench/cluster.py $(ARGS)

bench-faults: build $(TOOLS)
	.venv/bin/python bench/faults.py

bench-dashboard: build $(TOOLS)
	.venv/bin/python bench/dashboard.py

# It shares compiled dependencies with `make build`, and leaves the programs in target/release as they are.
gpu-check:
	CARGO_TARGET_DIR=target/gpu-check CARGO_BUILD_BUILD_DIR=target $(MAKE) gpu-archive KSHOT_TORCH=$(GPU_TORCH)

gpu-archive: $(LIBRARIES)
	"$(PYTHON)" bench/gpu_pack.py "$(DATA)/omniglot" target/gpu-check.tar.gz $(CARGO_FLAGS)

# .cargo/config.toml points LIBTORCH at the link, whose name does not depend on Python's version.
$(TORCH): requirements.txt
	"$(PYTHON)" -m venv .venv
	.venv/bin/pip install --requirement requirements.txt
	cd .venv && ln -sfn lib/python3*/site-packages/torch libtorch
	touch $@

$(TOOLS): requirements-dev.txt $(TORCH)
	.venv/bin/pip install --requirement requirements-dev.txt
	touch $@

$(OLD_TORCH).installed:
	"$(PYTHON)" -m venv .venv
	.venv/bin/pip install --upgrade --no-compile --target $(OLD_TORCH) torch==2.11.0 nvidia-cuda-crt==13.0.88
	touch $@

$(OLD_LOCK): Cargo.lock
	mkdir -p $(@D)
	cp Cargo.lock $@
	cargo update tch --precise 0.24.0
