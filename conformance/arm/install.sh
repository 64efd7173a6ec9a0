#!/usr/bin/env bash
# Unpacks QEMU, Debian's Python for arm64 and anyshape's dependencies into a folder. It needs Debian 12, and not root.
# Usage: install.sh FOLDER PYTHON
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1") python=$2 project=$(realpath "$(dirname "$0")/../..")

# Downloads packages and all that they need, with apt's state in our own folder, and unpacks them.
unpack() {
    local architecture=$1 target=$2 state=$folder/apt/$1
    mkdir -p "$state"/{lists,archives}/partial "$target"
    touch "$state/status"
    local apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "${@:3}"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$target"
    done
}

rm -rf "${folder:?}"/{apt,qemu,root,packages}
unpack "$(dpkg --print-architecture)" "$folder/qemu" qemu-user-static
unpack arm64 "$folder/root" python3.11 libstdc++6
rm -r "${folder:?}/apt"

# The same versions as on the host. A constraint cannot have extras.
sed 's/\[.*]//' "$project/requirements-dev.txt" >"$folder/constraints.txt"
"$python" -c 'import sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
print(*project["dependencies"], *project["optional-dependencies"].get("text", ()), sep="\n")' \
    <"$project/pyproject.toml" >"$folder/requirements.txt"
"$python" -m pip install --quiet --target "$folder/packages" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    --constraint "$folder/constraints.txt" --requirement "$folder/requirements.txt"
