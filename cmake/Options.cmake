option(QUANTD_DAEMON "Build the daemon. Without it, libquantd needs no other library but OpenBLAS" ON)
option(QUANTD_TESTS "Build the tests, which need Criterion" OFF)
option(QUANTD_BENCH "Build the benchmarks" OFF)
option(QUANTD_FUZZ "Build the targets of tests/fuzz for libFuzzer, which needs clang" OFF)
option(QUANTD_WERROR "Make warnings errors" OFF)
set(QUANTD_SANITIZE "" CACHE STRING "address (with undefined behaviour), thread, or nothing")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)

add_compile_definitions(_GNU_SOURCE QD_VERSION="${PROJECT_VERSION}")
# A fused multiply-add rounds once where the frameworks round twice.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wvla -Wformat=2
                    $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes> $<$<COMPILE_LANGUAGE:C>:-Wmissing-prototypes>)
if(QUANTD_WERROR)
    add_compile_options(-Werror)
endif()

if(QUANTD_SANITIZE STREQUAL "address")
    set(sanitizer_flags -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    add_compile_definitions(QD_SEPARATE_ALLOCATIONS)
elseif(QUANTD_SANITIZE STREQUAL "thread")
    set(sanitizer_flags -fsanitize=thread)
elseif(QUANTD_SANITIZE)
    message(FATAL_ERROR "QUANTD_SANITIZE is '${QUANTD_SANITIZE}'; it can be address or thread")
endif()
if(QUANTD_SANITIZE)
    # -g1 gives the line numbers that a sanitizer's report needs. Full debug information for the unrolled kernels
    # takes minutes to compile.
    add_compile_options(${sanitizer_flags} -O1 -g1 -fno-omit-frame-pointer -UNDEBUG)
    add_link_options(${sanitizer_flags})
endif()
if(QUANTD_FUZZ)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
