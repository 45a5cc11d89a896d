# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find native src -type f -not -path '*/__pycache__/*' -not -name '*.so')
MPIEXECS := build/launchers/openmpi/ready build/launchers/mpich/ready
export COTERIE_CACHE_DIR ?= $(CURDIR)/build/adapters
# Hundreds of ranks start, so their bytecode must be cached. Many tests mostly wait, so three run at once.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest -n 3
GUEST_PYTEST := env -u PYTHONDONTWRITEBYTECODE PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	PYTHONPATH=$(CURDIR)/tests:$(CURDIR)/tests/rdma $(BIN)/python -m pytest \
	-p on_verbs -p pytest_timeout -p no:cacheprovider $(or $(TESTS),@tests/rdma/suite.txt)
# Its name changes when libibverbs' headers come or go, which rebuilds Coterie.
VERBS := $(VENV)/verbs-$(if $(wildcard /usr/include/infiniband/verbs.h),present,absent)

# Prints a list from pyproject.toml, one requirement to a line.
requirements = $(BIN)/python -c \
	"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))$(1), sep='\n')"

.PHONY: demo test test-slow test-native test-rdma test-gpu test-torch test-aarch64 test-install
.PHONY: test-mpi4py
.PHONY: check-agreement soak asan tsan fuzz lint bench clean
.DELETE_ON_ERROR:

demo: $(VENV)/installed
	$(BIN)/coterie run -n 4 examples/kmeans.py
	$(BIN)/coterie bench all_reduce -n 2 -e 1M

test test-slow: $(VENV)/installed $(VENV)/test.txt $(MPIEXECS)
	$(BIN)/coterie build
	$(PYTEST) $(if $(findstring slow,$@),-m slow,-m "not slow" --dist loadfile) $(TESTS)

# The guest can't write bytecode, so the tests are first collected here.
test-rdma: $(VENV)/installed $(VENV)/test.txt
	$(GUEST_PYTEST) --collect-only -qq
	$(BIN)/python tests/rdma/machine.py $(GUEST_PYTEST)

test-gpu: $(VENV)/installed $(VENV)/test.txt $(VENV)/cuda.txt
	$(BIN)/python -m pytest -m gpu $(or $(TESTS),tests/gpu)

test-torch: $(VENV)/installed $(VENV)/test.txt
	$(BIN)/coterie build
	$(PYTEST) tests/backend
	tools/test-torch $(abspath $(BIN))/python $(or $(TORCHES),2.8 2.14.1 headers:2.15.0 headers:2.16.0)

test-mpi4py: $(VENV)/installed $(VENV)/test.txt
	tools/test-mpi4py $(abspath $(BIN))/python $(PROJECTS)

test-aarch64: $(VENV)/build.txt
	tools/test-aarch64 $(BIN)/python

test-install:
	tools/test-install $(or $(PYTHONS),$(PYTHON))

check-agreement: $(VENV)/installed
	$(BIN)/python tests/recovery/interleavings.py 3 4

soak: $(VENV)/installed $(VENV)/test.txt
	$(BIN)/python tools/soak

# These need clang and its sanitizers' runtime.
asan tsan: $(VENV)/installed $(VENV)/test.txt
	$(BIN)/python tools/sanitize $(if $(findstring asan,$@),address,thread) $(TESTS)

test-native: $(VENV)/installed $(VENV)/test.txt
	$(BIN)/python tools/sanitize thread
	$(BIN)/python tools/sanitize concurrent
	$(BIN)/python tools/sanitize fuzzer
	$(BIN)/python tools/fuzz --seconds 0 --native

fuzz: $(VENV)/installed $(VENV)/test.txt
	$(PIP) atheris
	$(BIN)/python tools/sanitize fuzzer
	$(BIN)/python tools/fuzz $(FUZZ)

lint: $(VENV)/installed $(VENV)/lint.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check-includes
	$(BIN)/clang-format --dry-run --Werror $(shell find native benchmarks tests -name '*.[ch]pp' -o -name '*.[ch]')

bench: $(VENV)/installed $(VENV)/test.txt
	$(BIN)/python benchmarks/compare.py --json build/results.json --plot build/results.png

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Coterie needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The build tools live in the environment, so that a rebuild compiles only what changed.
$(VENV)/build.txt: pyproject.toml | $(BIN)/python
	$(call requirements,['build-system']['requires']) > $@
	$(PIP) -r $@ cmake ninja

$(VENV)/test.txt $(VENV)/lint.txt $(VENV)/cuda.txt: $(VENV)/%.txt: pyproject.toml | $(BIN)/python
	$(call requirements,['project']['optional-dependencies']['$*']) > $@
	$(PIP) --no-compile -r $@

$(VERBS): | $(BIN)/python
	rm -f $(VENV)/verbs-*
	touch $@

$(VENV)/installed: $(SOURCES) $(VENV)/build.txt $(VERBS)
	@echo "Building Coterie. The first time takes a minute or two."
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --config-settings=build-dir=build/native .
	touch $@

# The two MPIs, whose mpiexec the tests run, can't share an environment.
build/launchers/%/ready: | $(BIN)/python
	$(PIP) --no-compile --no-warn-script-location --ignore-installed --prefix $(@D) $* mpi4py
	touch $@
