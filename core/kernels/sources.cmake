# Sets kernel_sources, and the flags of those that hold instructions which some CPU lacks. No other file may: these are
# reached only through a table that choose.c has found this CPU to run.
set(kernels ${CMAKE_CURRENT_LIST_DIR})
file(GLOB kernel_sources CONFIGURE_DEPENDS ${kernels}/*.c ${kernels}/scalar/*.c)

macro(quantd_add_kernel file)
    list(APPEND kernel_sources ${kernels}/${file})
    set_source_files_properties(${kernels}/${file} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mf16c -mfma)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    if(QUANTD_SANITIZE STREQUAL "address" AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
        # Some releases of gcc misalign 64-byte vectors in the frames that this check moves to the heap.
        list(APPEND avx512 --param=asan-use-after-return=0)
    endif()
    quantd_add_kernel(avx2/table.c ${avx2})
    quantd_add_kernel(avx2/matmul.c ${avx2})
    quantd_add_kernel(avx2/grouped.c ${avx2})
    quantd_add_kernel(avx2/matmul_vnni.c ${avx2} -mavxvnni)
    quantd_add_kernel(avx512/table.c ${avx512})
    quantd_add_kernel(avx512/matmul_vnni.c ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    quantd_add_kernel(neon/table.c)
    quantd_add_kernel(neon/matmul.c)
    quantd_add_kernel(neon/matmul_dot.c -march=armv8.2-a+dotprod)
endif()

# Nothing reads the floating-point exception flags. Told so, gcc vectorizes the choices in the loops of block_rules.h.
file(GLOB tables ${kernels}/*/table.c)
set_property(SOURCE ${tables} APPEND PROPERTY COMPILE_OPTIONS -fno-trapping-math)
