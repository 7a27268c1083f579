#!/usr/bin/env bash
# Install qemu-user, an aarch64 CPython and aarch64 wheels in DIRECTORY, on x86-64 Linux.
#
# Usage: setup_aarch64.sh DIRECTORY
#   QEMU_CPU=cortex-a76 DIRECTORY/python script.py
#
# Requires micromamba, and $PYTHON (python3 by default) with pip. Does not require root.
set -euo pipefail

python_version=3.11
glibc_minor_version=28
# ONNX Runtime is pinned because its int4 arithmetic on ARM differs between releases.
requirements=(onnxruntime==1.32.0 onnx onnx-ir 'ml_dtypes!=0.7.0')
requirements+=(filelock msgspec platformdirs psutil xxhash)

mkdir -p "${1:?usage: $0 DIRECTORY}"
cd "$1"
rm -rf python qemu conda site-packages

# create_conda_environment NAME PLATFORM PACKAGE...
create_conda_environment() {
    # --no-pyc: bytecode compilation would execute the aarch64 interpreter without qemu.
    micromamba create --yes --quiet --no-pyc --override-channels --channel conda-forge \
        --prefix "$PWD/$1" --platform "$2" "${@:3}"
}

# Debian 12's qemu 7.2 exposes the host's /proc/cpuinfo, which crashes "import onnxruntime".
create_conda_environment qemu linux-64 \
    "qemu-execve-aarch64>=10" "sysroot_linux-aarch64=2.$glibc_minor_version"
create_conda_environment conda linux-aarch64 "python=$python_version" libstdcxx

# pip does not expand a manylinux_2_N tag to the older tags.
platform_options=(--platform manylinux2014_aarch64)
for minor_version in $(seq 17 "$glibc_minor_version"); do
    platform_options+=(--platform "manylinux_2_${minor_version}_aarch64")
done
"${PYTHON:-python3}" -m pip install --quiet --quiet --no-compile --no-warn-conflicts \
    --only-binary=:all: --target site-packages --python-version "$python_version" \
    --implementation cp "${platform_options[@]}" "${requirements[@]}"
# Unlike PYTHONPATH, a .pth file does not apply to a virtual environment of this interpreter.
echo "$PWD/site-packages" >"conda/lib/python$python_version/site-packages/overlay.pth"
# Bytecode is portable within a Python version, and the host compiles it far faster than qemu.
"${PYTHON:-python3}" -m compileall -qq -j 0 -x '/(tests?|tools|transformers|backend|reference)/' \
    site-packages "conda/lib/python$python_version" || true

# Written last, so that its presence means a complete installation.
cat >python <<'WRAPPER'
#!/bin/sh
# Run the aarch64 CPython under qemu-user. QEMU_CPU selects the CPU model.
script=$(readlink -f "$0")
directory=${script%/*}
export QEMU_CPU="${QEMU_CPU:-cortex-a76}" PYTHONHOME="$directory/conda" PYTHONNOUSERSITE=1
# -0 makes this script sys.executable, so subprocesses and virtual environments are emulated too.
exec "$directory/qemu/bin/qemu-execve-aarch64" -0 "$0" \
    -L "$directory/qemu/aarch64-conda-linux-gnu/sysroot" \
    -E "LD_LIBRARY_PATH=$directory/conda/lib" "$directory/conda/bin/python" "$@"
WRAPPER
chmod +x python
