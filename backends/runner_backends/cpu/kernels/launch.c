/* Runs a list of launches on one team of threads: a single eager call, or a whole graph. */
#include "tensor.h"

typedef struct {
    void (*kernel)(const void *);
    const void *arguments;
} Launch;

__attribute__((visibility("default"))) void run(const Launch *launches, i64 count, i64 threads) {
#pragma omp parallel num_threads(threads)
    for (i64 i = 0; i < count; i++) launches[i].kernel(launches[i].arguments);
}

__attribute__((visibility("default"))) int has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 0;
#endif
}

float *scratch(i64 floats) {
    static _Thread_local float *memory;
    static _Thread_local i64 capacity;
    if (floats > capacity) {
        free(memory);
        capacity = round_up(floats, 1 << 14);
        memory = aligned_alloc(64, capacity * sizeof(float));
        if (!memory) {
            fputs("runner-core: out of memory for a kernel's scratch space\n", stderr);
            abort();
        }
    }
    return memory;
}
