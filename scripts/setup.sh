# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what a build needs, outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/torchloop
mkdir -p "$cache"

say() { echo "torchloop: $*" >&2; }
die() {
  say "$@"
  exit 1
}
have() { command -v "$1" >/dev/null; }

conda_tool() { command -v micromamba || command -v mamba || command -v conda; }

# once FOLDER COMMAND...: has the command fill the folder, unless an earlier call finished that.
once() {
  local folder=$1
  shift
  [[ -e $folder/.complete ]] && return
  rm -rf "$folder"
  "$@" >&2 || die "could not set up $folder"
  touch "$folder/.complete"
}

# shellcheck source=scripts/machine.sh
source "$root/scripts/machine.sh"

# folder_for NAME WORD...: a folder of the cache that changes with the words.
folder_for() { echo "$cache/$1-$(cksum <<<"${*:2}" | cut -d' ' -f1)"; }

# packages_in FILE: those of a conda environment file, a line each.
packages_in() { sed -n '/^dependencies:/,$s/^ *- //p' "$1"; }

# conda_prefix NAME PACKAGE...: prints the prefix of an environment that has them. Other channels
# are overridden, since Miniconda would stop at their terms of service.
conda_prefix() {
  local tool prefix
  tool=$(conda_tool) || die "this needs micromamba, mamba or conda on the PATH"
  prefix=$(folder_for "$@")
  [[ -e $prefix/.complete ]] || say "installing $prefix"
  once "$prefix" "$tool" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${@:2}"
  echo "$prefix"
}

# conda_environment FILE: the same for an environment file.
conda_environment() {
  local packages
  mapfile -t packages < <(packages_in "$1")
  conda_prefix "$(sed -n 's/^name: //p' "$1")" "${packages[@]}"
}

# unpack_debian FOLDER PACKAGE...: needs no root, since apt gets lists of its own.
unpack_debian() {
  local folder=$1 package
  shift
  local apt=(apt-get -qq -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::Cache=$folder/apt"
    -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$folder/apt/lists/partial"
  "${apt[@]}" update || say "apt could not read all its sources"
  (cd "$folder/apt" && "${apt[@]}" download "$@") || return
  for package in "$folder"/apt/*.deb; do dpkg -x "$package" "$folder" || return; done
  rm -rf "$folder/apt"
}

# pip_install FOLDER BASE ARGUMENT...: into a new virtual environment, which sees the packages of
# the Python BASE unless that is empty.
pip_install() {
  local sites='import site; print(*site.getsitepackages(), sep="\n")'
  say "installing ${*:3} in $1"
  "${2:-python3}" -m venv "$1" || return
  [[ -z $2 ]] || "$2" -c "$sites" >"$("$1/bin/python" -c "$sites" | head -n 1)/base.pth"
  "$1/bin/python" -m pip install --quiet --no-compile "${@:3}"
}

# python_with REQUIREMENTS [BASE [PACKAGE...]]: prints the path of a Python that has them. What the
# Python BASE has is not installed again.
python_with() {
  local folder
  folder=$(folder_for venv "$(cat "$1")" "${@:2}")
  once "$folder" pip_install "$folder" "${2:-}" --requirement "$1" "${@:3}"
  echo "$folder/bin/python"
}

# wheel_prefix CHOICE: prints the folder of a virtual environment with PyTorch's wheel.
wheel_prefix() {
  local folder wheels
  mapfile -t wheels < <(wheels_of "$1")
  folder=$(folder_for wheel "${wheels[@]}")
  once "$folder" pip_install "$folder" "" "${wheels[@]}" cmake ninja
  echo "$folder"
}

points_to_libtorch() {
  local prefix prefixes
  IFS=':;' read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  for prefix in "${prefixes[@]}"; do
    [[ -e $prefix/share/cmake/Torch || -e $prefix/Torch/TorchConfig.cmake ||
      -e $prefix/TorchConfig.cmake ]] && return
  done
  return 1
}

add_prefix() { export CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+${CMAKE_PREFIX_PATH//;/:}:}$1; }

# Each takes the choice of LibTorch, which is empty where the user has one.
set_up_by_conda() {
  local prefix packages
  mapfile -t packages < <(
    packages_in "$root/environment.yml" | grep -v ^pytorch
    [[ -z $1 ]] || conda_packages_of "$1"
  )
  # Conda would ask the driver by itself, and might choose otherwise.
  [[ $1 != cuda* ]] || local -x CONDA_OVERRIDE_CUDA=${1#cuda}.9
  prefix=$(conda_prefix torchloop "${packages[@]}") || exit
  add_prefix "$prefix"
  PATH=$prefix/bin:$PATH
  [[ -n $1 ]] || return 0
  torch_python=$prefix/bin/python
  # Where a plain `cmake --preset` looks last.
  ln -sfn "$prefix" "$cache/default"
}

set_up_by_wheel() {
  local prefix
  if [[ -n $1 ]]; then
    have python3 || die "install Python 3, micromamba, mamba or conda, or set" \
      "CMAKE_PREFIX_PATH to a LibTorch of version 2.10 or later"
    prefix=$(wheel_prefix "$1") || exit
    PATH=$prefix/bin:$PATH
    add_prefix "$(echo "$prefix"/lib/python3*/site-packages/torch)"
    torch_python=$prefix/bin/python
  fi
  # Without apt, CMake downloads those that the system lacks.
  if have apt-get; then
    once "$cache/debian" unpack_debian "$cache/debian" nlohmann-json3-dev libcli11-dev zlib1g-dev
    add_prefix "$cache/debian/usr"
  fi
}

# Sets PATH and CMAKE_PREFIX_PATH, and torch_python to the Python that goes with the LibTorch.
set_up() {
  local choice=""
  have "${CXX:-c++}" || die "install a C++20 compiler, such as g++ 12 or later"
  # shellcheck disable=SC2034
  torch_python=$(command -v python3 || echo python3)
  if points_to_libtorch; then
    say "LibTorch from CMAKE_PREFIX_PATH"
  else
    choice=$(choose_libtorch) || exit
  fi
  if conda_tool >/dev/null; then set_up_by_conda "$choice"; else set_up_by_wheel "$choice"; fi
  have cmake || die "install CMake 3.25 or later"
  if have ninja; then export CMAKE_GENERATOR=Ninja; fi
}

# Sets FC, and installs gfortran where the machine has none.
set_up_fortran() {
  if [[ -n ${FC:-} ]] || have gfortran; then return; fi
  FC=$(conda_prefix fortran gfortran)/bin/gfortran || exit
  export FC
}

# The number of compiles at once: each takes up to 3 GB.
jobs() {
  local cores fit
  cores=$(getconf _NPROCESSORS_ONLN)
  fit=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE) / 3000000000))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((fit < 1 ? 1 : fit < cores ? fit : cores))}"
}

# configure PRESET [OPTION...]: starts afresh when the tools or libraries are others than last time.
configure() {
  local build=$root/build/$1 fresh=() extra
  local setting="$CMAKE_PREFIX_PATH ${CXX:-} ${FC:-} ${TORCHLOOP_CMAKE_FLAGS:-}"
  read -ra extra <<<"${TORCHLOOP_CMAKE_FLAGS:-}"
  [[ $(cat "$build/setting" 2>/dev/null) == "$setting" ]] || fresh=(--fresh)
  cmake -S "$root" --preset "$@" "${extra[@]}" "${fresh[@]}" --log-level=WARNING >/dev/null
  echo "$setting" >"$build/setting"
}

# build PRESET [TARGET...]
build() { cmake --build "$root/build/$1" --parallel "$(jobs)" ${2:+--target} "${@:2}" >&2; }

# The examples that this project builds, a line each.
examples() { (cd "$root/examples" && for main in */main.cpp; do dirname "$main"; done | grep -vx starter); }
