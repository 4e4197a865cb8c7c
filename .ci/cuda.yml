name: cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.0=cuda130*
  - cuda-nvcc-tools
  - cuda-crt
  - cuda-cudart-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
