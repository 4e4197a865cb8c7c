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

# conda_environment FILE: prints the prefix of an environment made from the file.
conda_environment() {
  local tool prefix yes=()
  tool=$(conda_tool) || die "this needs micromamba, mamba or conda on the PATH"
  prefix=$cache/$(sed -n 's/^name: //p' "$1")-$(cksum <"$1" | cut -d' ' -f1)
  [[ $tool == */conda ]] || yes=(--yes)
  [[ -e $prefix/.complete ]] || say "installing $prefix"
  once "$prefix" "$tool" env create --quiet "${yes[@]}" --prefix "$prefix" --file "$1"
  echo "$prefix"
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

# pip_install FOLDER ARGUMENT...: into a new virtual environment.
pip_install() {
  say "installing ${*:2} in $1"
  python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-compile "${@:2}"
}

# python_with REQUIREMENTS: prints the path of a Python that has them.
python_with() {
  local folder
  folder=$cache/venv-$(cksum <"$1" | cut -d' ' -f1)
  once "$folder" pip_install "$folder" --requirement "$1"
  echo "$folder/bin/python"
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

# Sets PATH and CMAKE_PREFIX_PATH.
set_up() {
  local prefix file=$root/environment.yml
  have "${CXX:-c++}" || die "install a C++20 compiler, such as g++ 12 or later"
  if conda_tool >/dev/null; then
    if points_to_libtorch; then
      file=$cache/without-libtorch.yml
      grep -vE -- '- (pytorch|python|numpy|safetensors|pip)\b' "$root/environment.yml" >"$file"
    fi
    prefix=$(conda_environment "$file") || exit
    add_prefix "$prefix"
    PATH=$prefix/bin:$PATH
    # Where a plain `cmake --preset` looks last.
    [[ $file != "$root/environment.yml" ]] || ln -sfn "$prefix" "$cache/default"
  else
    if ! points_to_libtorch; then
      have python3 || die "install Python 3, micromamba, mamba or conda, or set" \
        "CMAKE_PREFIX_PATH to a LibTorch of version 2.10 or later"
      once "$cache/wheel" pip_install "$cache/wheel" 'torch==2.14.*' cmake ninja
      PATH=$cache/wheel/bin:$PATH
      add_prefix "$(echo "$cache"/wheel/lib/python3*/site-packages/torch)"
    fi
    # Without apt, CMake downloads those that the system lacks.
    if have apt-get; then
      once "$cache/debian" unpack_debian "$cache/debian" nlohmann-json3-dev libcli11-dev zlib1g-dev
      add_prefix "$cache/debian/usr"
    fi
  fi
  have cmake || die "install CMake 3.25 or later"
  if have ninja; then export CMAKE_GENERATOR=Ninja; fi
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
  local setting="$CMAKE_PREFIX_PATH ${CXX:-} ${TORCHLOOP_CMAKE_FLAGS:-}"
  read -ra extra <<<"${TORCHLOOP_CMAKE_FLAGS:-}"
  [[ $(cat "$build/setting" 2>/dev/null) == "$setting" ]] || fresh=(--fresh)
  cmake -S "$root" --preset "$@" "${extra[@]}" "${fresh[@]}" --log-level=WARNING >/dev/null
  echo "$setting" >"$build/setting"
}

# build PRESET [TARGET...]
build() { cmake --build "$root/build/$1" --parallel "$(jobs)" ${2:+--target} "${@:2}" >&2; }
