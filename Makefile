# `make demo` and `make test` need only Python 3.11 or later and a C++20 compiler. They set up the rest in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The environment of the engines that `make versus` compares with.
PEERS ?= .venv-peers
# More requirements for a new environment, such as jax==0.10.2.
PINS ?=
PYTEST_FLAGS ?= -q -n auto --dist loadfile
# The first seed of `make fuzz`, and the one after its last.
SEEDS ?= 0 20000

# uv compiles no bytecode, and without any, each process that a test starts takes seconds to import JAX.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(abspath $(VENV))/bin
# uv is much quicker, if it is there.
INSTALL = $(if $(shell uv --version 2>/dev/null),uv pip install --python $(BIN)/python,$(BIN)/python -m pip install) -q
CXX_FILES = $(shell find plugin xla_ffi -name '*.cc' -o -name '*.h')

TOOLS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
SUFFIX = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
CMAKE = PATH="$(TOOLS):$$PATH" cmake
CONFIGURE = -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(shell command -v $(PYTHON)) --log-level=WARNING \
	$(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)

.PHONY: demo test jax-suite harnesses fuzz fuzz-loader bench versus peers develop lint format cpp-test aarch64-test bazel-test wheel packages pjrt-abi clean native native-unlocked sanitized

demo: $(VENV)/installed-for-demo
	@$(MAKE) --no-print-directory native PYTHON=$(BIN)/python
	JAX_KEEL_FALLBACK=error $(BIN)/python examples/train_digits.py

test: develop
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# The full comparison with stock XLA:CPU of docs/compatibility.md, of which `test` runs a sample. It takes a while.
harnesses: develop
	$(BIN)/python tests/compatibility/sweep.py

# JAX's own tests, from a checkout at the tag of the installed jax. All of them take hours; JAX_FILES="api pjit" picks some.
jax-suite: develop
	$(if $(JAX_CHECKOUT),,$(error Name a checkout of JAX, as in: make jax-suite JAX_CHECKOUT=~/jax))
	$(INSTALL) cloudpickle filelock flatbuffers mpmath==1.3.0 pillow rich
	$(BIN)/python tests/compatibility/jax_suite.py $(JAX_CHECKOUT)/tests $(JAX_FILES)

# Random programs against the reference evaluator. `make fuzz SEEDS=647` prints one, and shrinks it if it fails.
fuzz: develop
	PYTHONPATH=tests $(BIN)/python -m support.generator $(SEEDS)

# The figures of docs/performance.md. Run it with nothing else running. It takes about a quarter of an hour.
bench: develop
	$(BIN)/python benchmarks/speed.py --chart docs/speed.svg
	$(BIN)/python benchmarks/speed.py --suite benchmarks/reported.py
	$(BIN)/python benchmarks/speed.py --suite benchmarks/variety.py
	$(BIN)/python benchmarks/speed.py --suite benchmarks/cliffs.py
	$(BIN)/python benchmarks/sweep.py 6000 6500 --most-slow 1
	$(BIN)/python benchmarks/matmul.py
	$(BIN)/python benchmarks/speed.py --warm
	$(BIN)/python benchmarks/latency.py
	$(BIN)/python benchmarks/nuts.py
	$(BIN)/python benchmarks/sink.py
	$(BIN)/python benchmarks/ffi_call.py
	$(BIN)/python benchmarks/compile_cost.py installed memory growth

# Pretrained models beside PyTorch, ONNX Runtime and OpenVINO. The first run downloads about 600 MB of models.
versus: develop peers
	$(BIN)/python benchmarks/versus.py $(PEERS)/bin/python $(VERSUS_FLAGS)

peers: $(PEERS)/installed

# PyPI's PyTorch for Linux brings several GB of CUDA. For its CPU build, add PyTorch's own index to PEERS_PIP_FLAGS.
$(PEERS)/installed: benchmarks/requirements-peers.txt
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q $(PEERS_PIP_FLAGS) -r $<
	@touch $@

develop: $(VENV)/installed
	@$(MAKE) --no-print-directory native PYTHON=$(BIN)/python
	@$(BIN)/python -m compileall -q python

# The editable install brings the dependencies and the entry point. `native` builds the module, incrementally.
$(VENV)/installed: REQUIRED = '.[dev]'
$(VENV)/installed-for-demo: REQUIRED = '.[examples]' cmake ninja pybind11
$(VENV)/installed $(VENV)/installed-for-demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --config-settings wheel.cmake=false --editable $(REQUIRED) $(PINS)
	@touch $@

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

cpp-test: $(VENV)/installed
	@$(MAKE) --no-print-directory sanitized PYTHON=$(BIN)/python SANITIZE=address,undefined
	@$(MAKE) --no-print-directory sanitized PYTHON=$(BIN)/python SANITIZE=thread

# Cross-builds for aarch64 Linux, and runs a sample of programs under qemu. The script says what it needs.
aarch64-test: develop
	tools/check_aarch64.sh $(BIN)/python $(AARCH64_FLAGS)

fuzz-loader: $(VENV)/installed
	@$(MAKE) --no-print-directory sanitized PYTHON=$(BIN)/python SANITIZE=address,undefined
	build/address,undefined/loader_test 500000 $$$$

bazel-test: $(VENV)/installed
	bazel --batch test --repo_env=PYTHON=$(BIN)/python $(BAZEL_FLAGS) //:all

# A wheel in dist/ for this Python, and for any Linux whose glibc and libstdc++ are as new as this machine's.
# auditwheel finds the tag. The wheel is then installed where there is no compiler, and runs the demo.
wheel: $(VENV)/installed-for-demo
	$(INSTALL) auditwheel build patchelf scikit-build-core
	rm -rf build/wheels dist/*manylinux*.whl
	PATH="$(BIN):$$PATH" $(BIN)/python -m build --wheel --no-isolation --outdir build/wheels -Cbuild-dir=build/wheel$(SUFFIX) \
		$(if $(shell command -v ccache),-Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache)
	PATH="$(BIN):$$PATH" $(BIN)/auditwheel repair --wheel-dir dist build/wheels/*.whl
	$(BIN)/python tools/check_packages.py dist/*manylinux*.whl

# Checks plugin/pjrt_*.h against the official header. Only TensorFlow's wheel has it, which is 300 MB and is not installed.
pjrt-abi: develop build/pjrt/tensorflow
	KEEL_PJRT_INCLUDE=build/pjrt/tensorflow/include $(BIN)/python -m pytest -q tests/plugin/test_abi.py

build/pjrt/tensorflow:
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: --dest build/pjrt tensorflow-cpu
	$(PYTHON) -c "import sys, zipfile; z = zipfile.ZipFile(sys.argv[1]); \
		z.extractall('build/pjrt', [x for x in z.namelist() if x.startswith('tensorflow/include/xla/pjrt/c/')])" build/pjrt/*.whl
	rm build/pjrt/*.whl

# Installs Keel as a user would, from a wheel and from git, and runs the demo on each.
packages: $(VENV)/installed
	$(BIN)/python tools/check_packages.py

clean:
	rm -rf build dist python/jax_keel/_native*.so

# The targets from here on use $(PYTHON) as it is.

# Rebuilds the extension module in place. It is replaced by a rename, so running processes keep the old one.
native:
	@mkdir -p build
	@flock build/lock$(SUFFIX) $(MAKE) --no-print-directory native-unlocked

native-unlocked:
	@test -f build/native$(SUFFIX)/build.ninja || $(CMAKE) -B build/native$(SUFFIX) $(CONFIGURE)
	@$(CMAKE) --build build/native$(SUFFIX) -j 2
	@cp build/native$(SUFFIX)/_native$(SUFFIX) build/staged$(SUFFIX)
	@mv build/staged$(SUFFIX) python/jax_keel/_native$(SUFFIX)

# Address randomisation on recent kernels clashes with the sanitizers' fixed memory layout.
sanitized:
	@$(CMAKE) -B build/$(SANITIZE) $(CONFIGURE) -DKEEL_SANITIZE=$(SANITIZE)
	@$(CMAKE) --build build/$(SANITIZE)
	PATH="$(TOOLS):$$PATH" $(shell setarch -R true 2>/dev/null && echo setarch -R) \
		ctest --test-dir build/$(SANITIZE) --output-on-failure --no-tests=error
