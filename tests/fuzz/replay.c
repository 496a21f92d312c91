/* Stands in for libFuzzer: gives each file that is named to the target, once. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/fuzz/properties.h"

int main(int argc, char **argv)
{
    REQUIRE(argc > 1);
    for (int i = 1; i < argc; i++) {
        fprintf(stderr, "%s\n", argv[i]);
        struct stat status;
        FILE *file = fopen(argv[i], "rb");
        REQUIRE(file && fstat(fileno(file), &status) == 0);
        const size_t size = (size_t)status.st_size;
        uint8_t *data = malloc(qd_max_size(size, 1));
        REQUIRE(data && fread(data, 1, size, file) == size && fclose(file) == 0);
        LLVMFuzzerTestOneInput(data, size);
        free(data);
    }
    return 0;
}
