add_library(benchmark_cases OBJECT EXCLUDE_FROM_ALL steps.cpp control.cpp parts.cpp data.cpp large.cpp)
set_target_properties(benchmark_cases PROPERTIES UNITY_BUILD ON)
torchloop_program(benchmark_cases)

if(TORCHLOOP_BUILD_BENCHMARKS)
  torchloop_require(benchmark)
  # The folder of an ONNX Runtime, which is a peer of the predictor. scripts/bench --peers sets it.
  if(TORCHLOOP_ONNXRUNTIME)
    target_compile_definitions(benchmark_cases PRIVATE TORCHLOOP_WITH_ONNXRUNTIME)
    target_include_directories(benchmark_cases SYSTEM PRIVATE
                               ${TORCHLOOP_ONNXRUNTIME}/include/onnxruntime/core/session)
    target_link_libraries(benchmark_cases PUBLIC ${TORCHLOOP_ONNXRUNTIME}/lib/libonnxruntime.so)
  endif()
  add_executable(benchmarks main.cpp)
  torchloop_program(benchmarks benchmark_cases benchmark::benchmark)
endif()
