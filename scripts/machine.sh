# shellcheck shell=bash
# Sourced by setup.sh: which build of LibTorch fits this machine.

has_nvidia_card() {
  local card
  for card in /sys/bus/pci/devices/*; do
    [[ $(cat "$card/vendor" "$card/class" 2>/dev/null) == $'0x10de\n0x03'* ]] && return
  done
  return 1
}

# Prints "cpu", "cuda12" or "cuda13", and after it the reason.
fitting_libtorch() {
  local report driver oldest
  if ! have nvidia-smi; then
    if has_nvidia_card; then
      echo "cpu there is an NVIDIA GPU, but no driver (nvidia-smi is not on the PATH)"
    elif [[ -e /dev/kfd ]]; then
      echo "cpu an AMD GPU needs a LibTorch for ROCm, in CMAKE_PREFIX_PATH"
    else
      echo "cpu there is no NVIDIA GPU"
    fi
    return
  fi
  if ! report=$(nvidia-smi 2>&1) || [[ ! $report =~ CUDA[A-Z\ ]*Version:\ *([0-9]+)\.([0-9]+) ]]; then
    echo "cpu the GPU cannot be used, for nvidia-smi says: $(grep -m 1 . <<<"$report")"
    return
  fi
  local major=${BASH_REMATCH[1]}
  driver="the driver runs CUDA $major.${BASH_REMATCH[2]}"
  oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -xE '[0-9]+\.[0-9]' | sort -V | head -n 1) || true
  local capability=${oldest:-7.5}
  if ((major < 12)); then
    echo "cpu the GPU cannot be used: $driver, and LibTorch needs 12"
  elif ((${capability/./} < 70)); then
    echo "cpu the GPU cannot be used: it has compute capability $capability, and LibTorch needs 7.0"
  elif ((${capability/./} < 75)); then
    echo "cuda12 CUDA 13 has dropped the GPU's compute capability $capability"
  else
    echo "cuda$((major > 12 ? 13 : 12)) $driver"
  fi
}

# Prints "cpu", "cuda12" or "cuda13", and says in one line why.
choose_libtorch() {
  local choice=${TORCHLOOP_LIBTORCH:-} why="TORCHLOOP_LIBTORCH asks for it"
  [[ $choice =~ ^(|cpu|cuda12|cuda13)$ ]] ||
    die "TORCHLOOP_LIBTORCH must be cpu, cuda12 or cuda13, and is \"$choice\""
  if [[ -z $choice ]]; then
    read -r choice why < <(fitting_libtorch)
    why+=" (TORCHLOOP_LIBTORCH overrides this)"
  fi
  local name=${choice/cuda/CUDA }
  say "LibTorch for ${name/cpu/the CPU} on $(uname -m): $why"
  echo "$choice"
}

# conda_packages_of CHOICE: what takes the place of environment.yml's PyTorch.
conda_packages_of() {
  case $1-$(uname -m) in
    cpu-x86_64) packages_in "$root/environment.yml" | grep ^pytorch ;;
    cpu-*) echo 'pytorch[version=">=2.10,<2.15",build="cpu*"]' ;;
    *) printf '%s\n' 'pytorch[version=">=2.10,<2.15",build="cuda*"]' "cuda-version<$((${1#cuda} + 1))" \
      "cuda-crt-dev_linux-$(uname -m | sed s/x86_//)" cuda-cudart-dev libcublas-dev libcusparse-dev libcusolver-dev ;;
  esac
}

# wheels_of CHOICE: PyTorch's wheel, which also runs on a CPU, with the CUDA headers that it lacks.
wheels_of() {
  case $1 in
    cuda12) printf '%s\n' 'torch==2.10.*' 'cuda-toolkit[nvcc,cccl]==12.8.*' ;;
    *) printf '%s\n' 'torch==2.14.*' 'cuda-toolkit[crt,cccl]' ;;
  esac
}
