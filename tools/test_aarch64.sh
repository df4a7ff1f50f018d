#!/usr/bin/env bash
# Cross-compiles the tree in the current folder for aarch64, checks that its loops are NEON, and tests it under qemu.
# `make test-aarch64` runs it on a copy. Needs Debian's gcc-aarch64-linux-gnu, qemu-user and mmdebstrap.
set -euo pipefail
host_python=$1 root=$2

if [ ! -e "$root/ready" ]; then
    rm -rf "$root"
    mmdebstrap --variant=extract --arch=arm64 --include=python3,libpython3-dev,libgomp1,libstdc++6 \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root"
fi
version=$(basename "$(readlink "$root/usr/bin/python3")")
if [ ! -e "$root/ready" ]; then
    "$host_python" -m pip install --quiet --target "$root/packages" --only-binary=:all: --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy ml_dtypes hypothesis pytest pytest-xdist
    touch "$root/ready"
fi

# Tests start more interpreters through sys.executable, so that must be the emulator too.
cat > "$root/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME=$root/usr PYTHONPATH=$root/packages PYTHONEXECUTABLE=$root/python
unset OPENBLAS_CORETYPE
exec qemu-aarch64 -cpu cortex-a72 -L $root $root/usr/bin/$version "\$@"
SCRIPT
chmod +x "$root/python"

CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" _PYTHON_HOST_PLATFORM=linux-aarch64 \
    SETUPTOOLS_EXT_SUFFIX=.so CFLAGS="-I$root/usr/include/$version -idirafter $root/usr/include" \
    "$host_python" setup.py --quiet build_ext --inplace

# Four-lane multiply-adds, and conversions from and to float16.
for kernel in optimizers elementwise layer_norm sums; do
    aarch64-linux-gnu-objdump -d "fastadafactor/_native/${kernel}_baseline.so" > disassembly
    for instruction in 'f(mla|add)\s+v[0-9]+\.(4s|2d)' 'fcvtl2?\s+v[0-9]+\.4s' 'fcvtn2?\s+v[0-9]+\.[48]h'; do
        count=$(grep -cE "$instruction" disassembly)
        echo "$kernel: $count of $instruction"
    done
done

"$root/python" -m pytest -q -n auto "${@:3}"
