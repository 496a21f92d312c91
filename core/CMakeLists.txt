pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

file(GLOB sources CONFIGURE_DEPENDS *.c calibrate/*.c compat/*.c weights/*.c kernels/*.c kernels/scalar/*.c)

# Only these files may hold an instruction that some CPU lacks: their table is chosen at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    file(GLOB avx2_sources CONFIGURE_DEPENDS kernels/avx2/*.c)
    set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
    list(APPEND sources ${avx2_sources})
endif()

add_library(quantd_core STATIC ${sources})
set_target_properties(quantd_core PROPERTIES OUTPUT_NAME quantd POSITION_INDEPENDENT_CODE ON)
target_compile_options(quantd_core PRIVATE -ffunction-sections -fdata-sections)
target_include_directories(quantd_core PUBLIC include ${PROJECT_SOURCE_DIR})
target_link_libraries(quantd_core PUBLIC m Threads::Threads PRIVATE PkgConfig::OPENBLAS)
