quantd_add_suite(test_faults quantd_api quantd_store)
target_link_options(test_faults PRIVATE
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=aligned_alloc,--wrap=posix_memalign)
