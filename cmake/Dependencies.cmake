# torchloop_require(NAME): the installed package, or else a pinned download.

include(FetchContent)

function(torchloop_require name)
  set(nlohmann_json 3.11 nlohmann/json v3.12.0
      4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
  set(CLI11 2.1 CLIUtils/CLI11 v2.7.2
      46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
  set(Catch2 3 catchorg/Catch2 v3.16.0
      0957cae5821b17ce07f0833aaa52b5137643a8382203221f363a8303c109af34)
  set(benchmark 1.7 google/benchmark v1.9.5
      9631341c82bac4a288bef951f8b26b41f69021794184ece969f8473977eaa340)
  set(pin ${${name}})
  list(POP_FRONT pin oldest repository tag sha256)

  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  set(JSON_Install ${TORCHLOOP_INSTALL})
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  FetchContent_Declare(${name} SYSTEM
    URL https://github.com/${repository}/archive/${tag}.tar.gz URL_HASH SHA256=${sha256}
    FIND_PACKAGE_ARGS ${oldest} CONFIG GLOBAL)
  FetchContent_MakeAvailable(${name})
endfunction()
