# Each fuzz_NAME.c is a target. With QUANTD_FUZZ it is linked to libFuzzer, and scripts/fuzz runs it. Without, it is
# a test that replays seeds/NAME/, where an input that once showed a fault is kept.
add_library(fuzz_support STATIC properties.c ../api/formats/reading.c)
target_link_libraries(fuzz_support PUBLIC quantd_api quantd_store)

if(QUANTD_FUZZ)
    # Coverage of the kernels guides no search, and clang is slow to instrument them. They keep AddressSanitizer.
    file(GLOB kernel_tables ${PROJECT_SOURCE_DIR}/core/kernels/*/table.c)
    set_property(SOURCE ${kernel_tables} TARGET_DIRECTORY quantd_core APPEND
                 PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link,undefined)
endif()

file(GLOB targets CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} fuzz_*.c)
foreach(source ${targets})
    string(REGEX REPLACE "^fuzz_(.*)\\.c$" "\\1" name ${source})
    add_executable(fuzz_${name} ${source})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
    if(QUANTD_FUZZ)
        target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    else()
        target_sources(fuzz_${name} PRIVATE replay.c)
        file(GLOB seeds CONFIGURE_DEPENDS seeds/${name}/*)
        add_test(NAME fuzz_${name}_seeds COMMAND fuzz_${name} ${seeds})
    endif()
endforeach()
