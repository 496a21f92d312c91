pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

file(GLOB sources CONFIGURE_DEPENDS *.c calibrate/*.c calibrate/methods/*.c dialects/*.c schemes/*.c weights/*.c)
include(kernels/sources.cmake)

add_library(quantd_core STATIC ${sources} ${kernel_sources})
set_target_properties(quantd_core PROPERTIES OUTPUT_NAME quantd POSITION_INDEPENDENT_CODE ON)
target_compile_options(quantd_core PRIVATE -ffunction-sections -fdata-sections)
target_include_directories(quantd_core PUBLIC include ${PROJECT_SOURCE_DIR})
target_link_libraries(quantd_core PUBLIC m Threads::Threads PRIVATE PkgConfig::OPENBLAS)
