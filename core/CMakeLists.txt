pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)

file(GLOB sources CONFIGURE_DEPENDS *.c calibrate/*.c calibrate/methods/*.c dialects/*.c schemes/*.c weights/*.c)
include(kernels/sources.cmake)

add_library(quantd_core STATIC ${sources} ${kernel_sources})
set_target_properties(quantd_core PROPERTIES OUTPUT_NAME quantd POSITION_INDEPENDENT_CODE ON)
target_compile_options(quantd_core PRIVATE -ffunction-sections -fdata-sections)
# A loop's speed depends on where it lies in a cache line. Without this, a change to one kernel can slow another by 15%.
target_compile_options(quantd_core PRIVATE -falign-functions=64)
target_include_directories(quantd_core PUBLIC include ${PROJECT_SOURCE_DIR})
target_link_libraries(quantd_core PUBLIC m Threads::Threads PRIVATE PkgConfig::OPENBLAS)

# The solver stands apart, because its public functions need OpenBLAS and those of libquantd must not.
file(GLOB solver_sources CONFIGURE_DEPENDS solver/*.c)
add_library(quantd_solver STATIC ${solver_sources})
set_target_properties(quantd_solver PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(quantd_solver PUBLIC quantd_core PRIVATE PkgConfig::OPENBLAS)

# As in the kernel tables, this lets gcc vectorize loops that choose between two values. These run for every trial of a
# search for scales.
set_source_files_properties(schemes/scale.c weights/clip_estimate.c solver/scale_search.c
                            PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
