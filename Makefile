PYTHON ?= python3

TOOLS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
SUFFIX = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")
CMAKE = PATH="$(TOOLS):$$PATH" cmake
CONFIGURE = -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(shell command -v $(PYTHON)) --log-level=WARNING \
	$(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)

.PHONY: native native-unlocked

# Rebuilds the extension module in place. It is replaced by a rename, so running processes keep the old one.
native:
	@mkdir -p build
	@flock build/lock$(SUFFIX) $(MAKE) --no-print-directory native-unlocked

native-unlocked:
	@test -f build/native$(SUFFIX)/build.ninja || $(CMAKE) -B build/native$(SUFFIX) $(CONFIGURE)
	@$(CMAKE) --build build/native$(SUFFIX) -j 2
	@cp build/native$(SUFFIX)/_native$(SUFFIX) build/staged$(SUFFIX)
	@mv build/staged$(SUFFIX) python/jax_keel/_native$(SUFFIX)
