name: torchloop
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch=2.14.1=cpu_mkl*
  - python=3.13
  - numpy
  - safetensors
  - pip
  - catch2=3
  - benchmark
  - nlohmann_json
  - cli11
  - zlib
  - openmpi
  - cmake
  - ninja
  - ccache
