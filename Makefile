# Every target makes its own environment in .venv, and builds what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
NATIVE_SOURCES := setup.py $(shell find pyx include -type f)
PYTEST := $(BIN)/python -m pytest -q
# What exercises the kernels without torch or jax, for the builds that are slow to run.
KERNEL_FILES := --ignore tests/pytorch --ignore tests/test_docs.py --ignore tests/test_runtime.py
KERNEL_TESTS := $(KERNEL_FILES) -k "not torch and not optax and not autograd and not memory and not 240_mb"

.PHONY: FORCE demo test lint bench wheel sanitize test-clang test-serial test-aarch64 test-old-cpus clean
.SECONDARY:

demo: $(VENV)/built $(VENV)/demo.group
	$(BIN)/python examples/char_lm.py

# Two processes share the cores, so idle threads must sleep. A file stays in one process, with its slow fixtures.
test: $(VENV)/built $(VENV)/test.group $(VENV)/peers.group
	OMP_WAIT_POLICY=passive $(PYTEST) -n 2 --dist loadfile

lint: $(VENV)/test.group $(VENV)/lint.group
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(filter pyx/%,$(NATIVE_SOURCES))
	$(BIN)/mypy

# BENCH="adafactor sums" chooses among tools/bench_*.py.
BENCH ?= $(patsubst tools/bench_%.py,%,$(wildcard tools/bench_*.py))
bench: $(VENV)/built $(VENV)/bench.group $(VENV)/peers.group
	for topic in $(BENCH); do $(BIN)/python -m tools.bench_$$topic --write || exit; done

# The wheel is built from the sdist, for the Python that made the environment.
wheel: $(VENV)/release.group
	rm -rf dist
	$(BIN)/python -m build
	PATH="$(BIN):$$PATH" python tools/repair_wheel.py dist/*.whl wheelhouse

SANITIZERS := -fsanitize=address,undefined
sanitize: build/sanitize
	cd $< && CFLAGS="$(SANITIZERS) -fno-sanitize-recover=all" LDFLAGS="$(SANITIZERS)" $(BUILD_IN_PLACE)
	cd $< && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(PYTEST) -n auto --capture=sys $(KERNEL_TESTS)

test-clang: build/clang
	cd $< && CC=clang $(BUILD_IN_PLACE) && $(PYTEST) --ignore tests/pytorch --ignore tests/test_docs.py

test-serial: build/serial
	cd $< && FASTADAFACTOR_OPENMP=0 $(BUILD_IN_PLACE) && $(PYTEST) -n auto --ignore tests/pytorch

test-aarch64: build/aarch64
	cd $< && tools/test_aarch64.sh $(BIN)/python $(abspath build/aarch64-root) $(KERNEL_TESTS)

# The wheel, on emulated CPUs without AVX and without AVX-512. Unlike a real CPU, qemu 7.2 flushes float16 subnormals in
# AVX2's conversions. MindSpore's case 41 depends on those, so only `make test` can check it there.
EMULATED_TESTS := -k "(mindspore or follows_the_formula) and not avx2-launch-41 and not avx2-function-41"
test-old-cpus: wheel build/old-cpus
	cd build/old-cpus && rm -r fastadafactor && $(BIN)/pip install -q --no-deps --no-index -f ../../wheelhouse -t . fastadafactor
	cd build/old-cpus && for cpu in Nehalem Haswell; do \
		emulated="env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu $$cpu,check=off $(BIN)/python"; \
		$$emulated -m fastadafactor && $$emulated -m pytest -q $(KERNEL_FILES) $(EMULATED_TESTS) || exit; done

clean:
	rm -rf build dist wheelhouse $(VENV) fastadafactor/_native/*.so

BUILD_IN_PLACE := $(BIN)/python setup.py --quiet build_ext --inplace

# A copy of the tree, so that another build leaves the usual one alone.
build/%: FORCE $(VENV)/test.group $(VENV)/build.group
	rm -rf $@ && mkdir -p $@
	tar -c --exclude '*.so' --exclude __pycache__ \
		setup.py pyproject.toml README.md CHANGELOG.md LICENSE NOTICE docs examples fastadafactor include pyx tests tools | tar -xC $@
FORCE:

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/%.group: pyproject.toml $(VENV)/created
	$(BIN)/pip install --quiet $(if $(filter peers,$*),--no-deps) --group $*
	touch $@

# Editable, because Python finds the source folder first when it starts here.
$(VENV)/built: $(NATIVE_SOURCES) pyproject.toml $(VENV)/created
	$(BIN)/pip install --editable .
	touch $@
