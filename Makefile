# Every target installs what it needs first. Apple's make is 3.81, so use nothing newer.

SHELL := /bin/bash
SCRIPTS := src-tauri/scripts
TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
VENV := $(shell bash -c 'source $(SCRIPTS)/common.sh && echo "$$VENV"')
PEERS := $(shell bash -c 'source $(SCRIPTS)/common.sh && echo "$$PEERS"')
NODE_BIN := $(shell bash -c 'source $(SCRIPTS)/common.sh && echo "$$NODE_BIN"')
# `debug` builds sooner, and runs slower.
PROFILE ?= release
PROFILE_FLAG := $(if $(filter release,$(PROFILE)),--release)
BUILT := $(TARGET)/$(PROFILE)
PREFIX ?= $(HOME)/.local
# The Rust tests that are run again on the path of a Mac.
ON_METAL_TOO := backend:: sampler:: steps:: cancelling:: failures::
UI_SOURCES := $(shell find ui/src ui/index.html ui/vite.config.ts)

export PATH := $(NODE_BIN):$(PATH):$(HOME)/.cargo/bin
export PROPTEST_RNG_SEED ?= 1
ifeq ($(shell uname),Darwin)
# mlx-macos.sh chooses it.
unexport MLX_RS_METAL_PATH
# Goes before a Cargo command that builds the named profile.
with_mlx = bash $(SCRIPTS)/mlx-macos.sh run $(1)
HAS_DISPLAY := $(if $(SSH_CONNECTION),,yes)
else
HAS_DISPLAY := $(DISPLAY)$(WAYLAND_DISPLAY)
TEST_AS_A_MAC := PERCH_DEVICE=metal PERCH_PRECISION=float32 cargo test --locked --workspace -- $(ON_METAL_TOO)
endif

.PHONY: run build install package bench test test-agents lint check-macos bindings setup setup-test
.NOTPARALLEL:

ifneq ($(HAS_DISPLAY),)
run: build
	"$(BUILT)/perch-app" $(ARGS)
else
run: setup
	$(call with_mlx,$(PROFILE)) cargo build --locked $(PROFILE_FLAG) --package perch-cli
	"$(BUILT)/perch" serve --starter $(ARGS)
endif

build: setup ui/dist/index.html
	$(call with_mlx,$(PROFILE)) cargo build --locked $(PROFILE_FLAG) --workspace

install: build
	bash $(SCRIPTS)/ship.sh install "$(BUILT)" "$(PREFIX)"

package: build
	bash $(SCRIPTS)/ship.sh package "$(BUILT)"

bench: setup-test ui/dist/index.html
	@bash $(SCRIPTS)/setup.sh bench
	$(call with_mlx,release) cargo build --locked --release --workspace
	cd tests && PERCH_BIN_DIR="$(TARGET)/release" "$(VENV)/bin/python" -m bench --peers "$(PEERS)" $(ARGS)

test: setup-test ui/dist/index.html
	cd ui && npm test
	MLX_ENABLE_TF32=0 cargo test --locked --workspace
	$(TEST_AS_A_MAC)
	cargo build --locked --workspace --bins --examples
	OPENBLAS_NUM_THREADS=1 PERCH_BIN_DIR="$(TARGET)/debug" "$(VENV)/bin/pytest" -n 2 --dist worksteal tests

# It builds what `test` builds, so that Cargo has nothing to do after that.
test-agents: setup-test ui/dist/index.html
	@bash $(SCRIPTS)/setup.sh agents
	cargo build --locked --workspace --bins --examples
	PERCH_BIN_DIR="$(TARGET)/debug" bash $(SCRIPTS)/test-agents.sh $(ARGS)

lint: setup-test ui/dist/index.html
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cd ui && npm run lint && npm run check
	"$(VENV)/bin/ruff" check tests
	"$(VENV)/bin/ruff" format --check tests
	shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)/*.sh .ci/run

check-macos: setup ui/dist/index.html
	bash $(SCRIPTS)/check-macos.sh

bindings: setup ui/dist/index.html
	UPDATE_BINDINGS=1 cargo test --locked --workspace bindings_are_current

setup:
	@bash $(SCRIPTS)/setup.sh build

setup-test:
	@bash $(SCRIPTS)/setup.sh test

ui/node_modules/.package-lock.json: ui/package-lock.json
	cd ui && npm ci --no-audit --no-fund

ui/dist/index.html: ui/node_modules/.package-lock.json $(UI_SOURCES)
	cd ui && npm run build
