# rattler-build build --recipe cmake/recipe
package:
  name: torchloop
  version: 0.2.0

source:
  path: ../..

build:
  noarch: generic
  script:
    - cmake -B package -G Ninja -DCMAKE_INSTALL_PREFIX=$PREFIX -DCMAKE_PREFIX_PATH=$PREFIX -DTORCHLOOP_BUILD_EXAMPLES=OFF
    - cmake --install package

requirements:
  build:
    - cmake >=3.25
    - ninja
  host:
    - libtorch >=2.10 cpu*
    - nlohmann_json >=3.11
  run:
    - libtorch >=2.10
    - nlohmann_json >=3.11
  ignore_run_exports:
    from_package:
      - libtorch

tests:
  - package_contents:
      files:
        - include/torchloop/torchloop.hpp
        - share/cmake/torchloop/torchloopConfig.cmake

about:
  summary: Device-portable training loops over LibTorch
  license: Apache-2.0
  license_file: LICENSE
