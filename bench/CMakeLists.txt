add_library(bench_kernels MODULE native/kernels.c)
target_link_libraries(bench_kernels PRIVATE quantd_core)

if(QUANTD_DAEMON)
    pkg_check_modules(SINK_HTTP REQUIRED IMPORTED_TARGET libmicrohttpd)
    add_executable(bench_sink native/sink.c)
    target_include_directories(bench_sink PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/core/include)
    target_link_libraries(bench_sink PRIVATE PkgConfig::SINK_HTTP)
endif()
