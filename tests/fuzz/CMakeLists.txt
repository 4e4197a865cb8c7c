add_compile_options(-g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
find_package(ZLIB REQUIRED)

add_executable(fuzz_weights EXCLUDE_FROM_ALL weights.cpp)
target_link_libraries(fuzz_weights PRIVATE program_settings)
add_executable(fuzz_idx EXCLUDE_FROM_ALL idx.cpp ${PROJECT_SOURCE_DIR}/examples/common/idx.cpp)
target_link_libraries(fuzz_idx PRIVATE program_settings ZLIB::ZLIB)
