# The kernels alone, built either for Arm to run under qemu, or for x86-64 on emulated intrinsics.
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)
include(${root}/cmake/Options.cmake)
include(${root}/core/kernels/sources.cmake)
include_directories(${root} ${root}/core/include)
enable_testing()

add_library(kernels STATIC ${kernel_sources} ${root}/core/arena.c ${root}/core/error.c ${root}/core/tensor.c)
target_link_libraries(kernels PUBLIC m)
add_executable(compare_kernels compare.c cases.c products.c grouped.c)
target_link_libraries(compare_kernels PRIVATE kernels)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # The same sources, with no instruction beyond AVX2. Less optimization keeps the build short.
    list(FILTER kernel_sources INCLUDE REGEX "(vnni|avx512/table)\\.c$")
    set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS
        "${avx2};-O1;-Wno-psabi;-include;${CMAKE_CURRENT_LIST_DIR}/intrinsics.h")
    set_property(SOURCE ${root}/core/kernels/avx2/table.c APPEND PROPERTY COMPILE_OPTIONS -O1)
    target_sources(compare_kernels PRIVATE emulated/cpu.c)
    target_compile_definitions(compare_kernels PRIVATE "CHECKED_ON=\"EMULATED intrinsics\"")
    add_test(NAME x86 COMMAND compare_kernels 1 avx2-vnni avx512 avx512-vnni)
else()
    add_executable(choose_kernels choice.c)
    target_link_libraries(choose_kernels PRIVATE kernels -static)
    target_link_options(compare_kernels PRIVATE -static)
    target_compile_definitions(compare_kernels PRIVATE "CHECKED_ON=\"an EMULATED CPU\"")
    set(compare $<TARGET_FILE:compare_kernels> 1)
    add_test(NAME choice COMMAND qemu-aarch64 $<TARGET_FILE:choose_kernels>)
    # A Cortex-A53 has no dot product, and a Cortex-A76 has.
    add_test(NAME neon COMMAND qemu-aarch64 -cpu cortex-a53 ${compare} neon)
    add_test(NAME neon-dot COMMAND qemu-aarch64 -cpu cortex-a76 ${compare} neon-dot)
    add_test(NAME neon-dot-refused COMMAND qemu-aarch64 -cpu cortex-a53 ${compare} neon-dot)
    set_tests_properties(neon-dot-refused PROPERTIES PASS_REGULAR_EXPRESSION "neon-dot: NOT RUN")
endif()
