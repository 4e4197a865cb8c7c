add_library(benchmark_cases OBJECT EXCLUDE_FROM_ALL steps.cpp parts.cpp data.cpp large.cpp)
set_target_properties(benchmark_cases PROPERTIES UNITY_BUILD ON)
torchloop_program(benchmark_cases)

if(TORCHLOOP_BUILD_BENCHMARKS)
  torchloop_require(benchmark)
  add_executable(benchmarks main.cpp)
  torchloop_program(benchmarks benchmark_cases benchmark::benchmark)
endif()
