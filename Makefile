PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One worker more than there are cores, since many tests wait for a recording.
TESTS ?= -n $$(($$(nproc) + 1)) --dist worksteal
AXE_VERSION := 4.14.1
AXE := build/axe/.$(AXE_VERSION)
# NVIDIA's headers, against which the tests check replay's declarations: the oldest CUDA that it supports, and the newest.
HEADERS := build/nvidia/12.4 build/nvidia/13.5
C_FILES = $(shell find tracemerge -name '*.[ch]') tests/replay/units.c tests/support/stand_ins/cupti.c

# Modules are compiled as they are first imported, which takes far less time than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: accuracy accuracy-gpu replay-gpu ablation demo test test-callbacks test-lowest test-newest lint docs system-packages lock

demo: $(VENV)/.installed
	$(BIN)/tracemerge merge fixtures/replay/run.sqlite.xz fixtures/replay/power.parquet --step step -o demo.merged

test: system-packages build/slurm $(AXE) $(HEADERS) $(VENV)/.developing
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(TESTS)

# Real runs of Hugging Face's and Lightning's trainers. The frameworks are large, so they have their own environment.
test-callbacks: build/trainers/.installed
	OMP_NUM_THREADS=1 build/trainers/bin/pytest tests/callbacks

# The lowest versions that pyproject.toml allows.
test-lowest: ON = $(BIN)/python
test-lowest: VERSIONS = --resolution lowest-direct --only-binary :all: --no-binary tracemerge
# The newest versions, on another Python: make test-newest ON=python3.15
test-newest: ON = $(BIN)/python
test-lowest test-newest: system-packages build/slurm $(AXE) $(HEADERS) $(VENV)/.developing
	$(BIN)/uv venv --quiet --clear --python $(ON) build/$@
	$(BIN)/uv pip install --quiet --python build/$@ $(VERSIONS) --editable '.[cluster]'
	$(BIN)/uv pip freeze --quiet --python build/$@ --exclude-editable > build/$@/versions.txt
	$(BIN)/uv pip install --quiet --python build/$@ --constraint build/$@/versions.txt --group dev
	OPENBLAS_NUM_THREADS=1 build/$@/bin/pytest $(TESTS)

# Scores the captures in benchmarks/accuracy. Needs no GPU.
accuracy: $(VENV)/.installed
	$(BIN)/python -m benchmarks.accuracy.score
	$(BIN)/python -m benchmarks.accuracy.score --cost

# Captures and scores your own GPU, in about 100 s. Needs nvcc and nsys. More: make accuracy-gpu SCENARIOS="blocks blend"
CAPTURES ?= build/accuracy
accuracy-gpu: $(VENV)/.installed
	$(BIN)/python -m benchmarks.accuracy.capture $(CAPTURES) $(SCENARIOS)

# Checks replay on your own GPU, in about 15 minutes. Needs nvcc, nsys, PyTorch, torchvision, Transformers and JAX.
replay-gpu:
	$(PYTHON) -m benchmarks.replay.check build/replay $(CHECKS)

ablation: $(VENV)/.developing
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.ablation

lint: $(VENV)/.developing
	$(BIN)/mkdocs build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes the reference pages from the code, renews the output that the guides quote, and builds the manual as a site.
# A broken link, or a page that mkdocs.yml does not list, fails the build.
docs: $(VENV)/.developing
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.quotes
	$(BIN)/mkdocs build
	@echo 'To read and search it: $(BIN)/mkdocs serve'

# The real programs that the tests drive.
system-packages:
	.ci/apt-install build-essential gfortran git python3-dev chromium firefox-esr nodejs victoria-metrics openmpi-bin \
		libtrilinos-kokkos-dev poppler-utils texlive-latex-base

build/slurm:
	.ci/unpack-slurm $@

# axe-core checks the pages' accessibility. Some builds of Node.js bring their own npm.
$(AXE): | system-packages
	@command -v npm >/dev/null || .ci/apt-install npm
	npm install --silent --no-save --no-audit --no-fund --ignore-scripts --prefix $(@D) axe-core@$(AXE_VERSION)
	@touch $@

build/nvidia/12.4: PACKAGES = cupti-cu12 runtime-cu12 nvcc-cu12
build/nvidia/13.5: PACKAGES = cupti runtime crt
$(HEADERS): | $(BIN)/uv
	$(BIN)/uv pip install --quiet --no-deps --target $@.partial $(PACKAGES:%='nvidia-cuda-%==$(@F).*')
	@mv $@.partial $@

lock: | $(BIN)/uv
	$(BIN)/uv pip compile --universal --python-version 3.11 --no-header --no-annotate --group dev pyproject.toml -o requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/apt-install python3-venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.lock uv

# uv does not read pip's settings.
$(VENV)/.installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --constraint requirements.lock --editable .
	@touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(VENV) --requirement requirements.lock
	@touch $@

# PyTorch comes through pip, whose settings may name a build without CUDA. The tests need none.
build/trainers/.installed: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv build/trainers
	build/trainers/bin/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/uv pip install --quiet --python build/trainers --group trainers --editable .
	@touch $@
