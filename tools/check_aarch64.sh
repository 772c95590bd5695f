#!/usr/bin/env bash
# Cross-builds Keel for aarch64 Linux and checks it under qemu, on a CPU with the dot-product extension and on one
# without. The right results come from this machine. It needs micromamba, uv, and Debian's
# g++-aarch64-linux-gnu and qemu-user-static.
#
#   tools/check_aarch64.sh VENV/bin/python [--seeds N] [--vectors N]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(realpath -s "$1")
shift
export PATH="$(dirname "$python"):$PATH"
root=$PWD/build/aarch64
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# Only packages with native code are installed again. The others, with their bytecode, are this machine's.
pins=$("$python" -c 'from importlib.metadata import version
print(*[f"{x}=={version(x)}" for x in ("jaxlib", "llvmlite", "ml_dtypes", "numpy", "scipy")])')

if [[ "$(cat "$root/installed" 2>/dev/null)" != "$version $pins" ]]; then
  rm -rf "$root"
  micromamba create -q -y --no-pyc --platform linux-aarch64 -p "$root/python" -c conda-forge "python=$version" >/dev/null
  uv pip install -q --python "$python" --python-platform aarch64-manylinux_2_28 --no-deps --target "$root/packages" $pins
  echo "$version $pins" > "$root/installed"
fi

# It builds sooner without optimisation. Kernels are LLVM's, and are optimised as ever.
cmake -B "$root/native" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" -DCMAKE_CXX_FLAGS=-Wno-psabi -DCMAKE_CXX_FLAGS_RELEASE=-O0 \
  -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$root/python/include/python$version" >/dev/null
cmake --build "$root/native" -j "$(nproc)" -- --quiet

module=python/jax_keel/_native.cpython-${version/./}-aarch64-linux-gnu.so
cache=$(mktemp -d)
trap 'rm -rf "$cache" "$module"' EXIT
cp "$root"/native/_native*.so "$module"
export JAX_KEEL_CACHE_DIR=$cache JAX_KEEL_FALLBACK=error OPENBLAS_NUM_THREADS=1
PYTHONPATH=tests "$python" -m support.other_cpus write "$root/cases" "$@"

emulate() {
  PYTHONPATH="$PWD/python:$PWD/tests:$root/packages:$site" qemu-aarch64-static -cpu "$1" -L /usr/aarch64-linux-gnu \
    "$root/python/bin/python$version" -X faulthandler -m support.other_cpus check "$root/cases" "$2" --share "$3" 2
}
emulate cortex-a72 neon 0 &
plain=$!
status=0
emulate neoverse-n1 neon-dotprod 1 || status=1
wait $plain || status=1
exit $status
