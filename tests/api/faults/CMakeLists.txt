quantd_add_suite(fault_tests quantd_api quantd_store)
target_link_options(fault_tests PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=aligned_alloc,--wrap=posix_memalign)
