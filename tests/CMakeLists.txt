torchloop_require(Catch2)

if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  add_subdirectory(fuzz)
endif()


add_compile_definitions(TORCHLOOP_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

file(CONFIGURE OUTPUT without_backends.cpp CONTENT
     "#define WITHOUT_BACKENDS\n#include \"tests/support/everything.cpp\"\n")
add_library(unit_without_backends OBJECT ${CMAKE_CURRENT_BINARY_DIR}/without_backends.cpp)
target_link_libraries(unit_without_backends PRIVATE program_files)
target_precompile_headers(unit_without_backends REUSE_FROM libtorch_header)
add_executable(two_units support/everything.cpp)
target_link_libraries(two_units PRIVATE program_files unit_without_backends)

add_executable(release_0_1 compat/release_0_1.cpp)
torchloop_program(release_0_1)

add_library(simulated STATIC support/simulated.cpp support/simulated_graphs.cpp)
set_target_properties(simulated PROPERTIES UNITY_BUILD ON)
torchloop_program(simulated)

add_library(test_support OBJECT support/main.cpp)
torchloop_program(test_support Catch2::Catch2)
target_link_libraries(test_support PUBLIC simulated)

# A built-in callback as a user's own: under another name, outside the namespace, on public headers.
set(average_header ${PROJECT_SOURCE_DIR}/include/torchloop/callbacks/weight_average.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${average_header})
file(READ ${average_header} average)
string(REPLACE WeightAverage OwnAverage average "${average}")
string(REGEX REPLACE "<torchloop/[a-z_/]+.hpp>" "<torchloop/torchloop.hpp>" average "${average}")
string(REPLACE "namespace torchloop { inline namespace v1 {"
       "namespace user { inline namespace code { using namespace torchloop;" average "${average}")
file(CONFIGURE OUTPUT own_average.hpp CONTENT "${average}" @ONLY)

# Each translation unit costs ten seconds before its first line, so the files share a few.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${unit_sources})
set_target_properties(unit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 18)
torchloop_program(unit_tests test_support benchmark_cases example_idx Catch2::Catch2)
target_include_directories(unit_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# A process for each file and not for each case, since LibTorch takes a second to load.
foreach(source IN LISTS unit_sources)
  cmake_path(GET source STEM name)
  add_test(NAME ${name} COMMAND unit_tests --filenames-as-tags "[#${name}]")
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 900)
endforeach()

# Built as docs/limits.md tells plugins to be.
add_library(plugin MODULE support/plugin.cpp)
target_link_libraries(plugin PRIVATE program_settings)
target_link_options(plugin PRIVATE LINKER:-z,nodelete)
set_target_properties(plugin PROPERTIES CXX_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_library(faulty_file_system MODULE support/faulty_file_system.cpp)
target_compile_features(faulty_file_system PRIVATE cxx_std_20)
set_target_properties(faulty_file_system PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp)
add_executable(driver ${driver_sources})
set_target_properties(driver PROPERTIES UNITY_BUILD ON)
torchloop_program(driver simulated ${CMAKE_DL_LIBS})

add_executable(c_tests bindings/c_test.cpp)
torchloop_program(c_tests test_support torchloop::c Catch2::Catch2)
if(TARGET fortran)
  find_package(MPI REQUIRED COMPONENTS Fortran)
  add_executable(host_fortran bindings/host.f90)
  target_link_libraries(host_fortran PRIVATE torchloop::fortran MPI::MPI_Fortran)
  target_compile_options(host_fortran PRIVATE -fopenmp -fcheck=all -ffpe-trap=invalid,zero,overflow)
  target_link_options(host_fortran PRIVATE -fopenmp)
endif()

set(TORCHLOOP_PYTHON python3 CACHE STRING "A Python that has tests/requirements.txt")
file(GLOB python_tests CONFIGURE_DEPENDS python/test_*.py)
foreach(source IN LISTS python_tests)
  cmake_path(GET source STEM name)
  add_test(NAME ${name} COMMAND ${TORCHLOOP_PYTHON} -m pytest -q -rs -p no:cacheprovider ${source})
  set_tests_properties(${name} PROPERTIES LABELS python TIMEOUT 1500
                       ENVIRONMENT TORCHLOOP_BUILD=${PROJECT_BINARY_DIR})
endforeach()
# Two run at once, and threads that spin would keep the other's from the cores.
get_property(all_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${all_tests} PROPERTIES ENVIRONMENT_MODIFICATION "OMP_WAIT_POLICY=set:passive;KMP_BLOCKTIME=set:0")

# The longest go first, so that none ends alone on one core.
set_tests_properties(test_package test_source PROPERTIES COST 200)
set_tests_properties(test_accelerator test_distributed test_examples test_exported test_large
                     test_launchers test_programs test_saved_models test_science PROPERTIES COST 100)

add_executable(loader_tests EXCLUDE_FROM_ALL unit/data_test.cpp unit/replay_test.cpp)
set_target_properties(loader_tests PROPERTIES UNITY_BUILD ON)
torchloop_program(loader_tests test_support Catch2::Catch2)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "sanitize=thread")
  add_test(NAME loader COMMAND loader_tests)
  set_tests_properties(loader PROPERTIES LABELS loader)
endif()

# What reads files and data or manages memory, for ASan and UBSan in CI.
add_executable(io_tests EXCLUDE_FROM_ALL unit/data_test.cpp unit/files_test.cpp unit/weights_test.cpp
               unit/tensor_files_test.cpp unit/plans_test.cpp)
set_target_properties(io_tests PROPERTIES UNITY_BUILD ON)
torchloop_program(io_tests test_support Catch2::Catch2)
