# Plain programs, so that they can be cross-compiled and run under an emulator. Within quantd's build they test the
# library on this CPU. Configured alone, as `make test-kernels` does, this folder tests the tables of other CPUs.
cmake_minimum_required(VERSION 3.22)
if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
    project(quantd_emulated_kernels LANGUAGES C)
    include(emulated/emulated.cmake)
    return()
endif()

add_executable(compare_kernels compare.c cases.c products.c grouped.c)
add_executable(choose_kernels choice.c)
foreach(program compare_kernels choose_kernels)
    target_link_libraries(${program} PRIVATE quantd_core)
    add_test(NAME ${program} COMMAND ${program})
endforeach()
