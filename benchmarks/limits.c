/* Prints how fast all cores together read memory (GB/s), and multiply and add in float32 (GFLOP/s). */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
enum { VECTOR = 64 };
#elif defined(__AVX__)
enum { VECTOR = 32 };
#else
enum { VECTOR = 16 };
#endif
enum { BYTES = 1 << 30, PASSES = 5, SUMS = 12, STEPS = 20000000 };
typedef float vec __attribute__((vector_size(VECTOR)));
typedef long bits __attribute__((vector_size(VECTOR)));

static volatile float sink;

/* Each thread reads its share as several streams at once. */
static double bandwidth(const bits *memory, long streams) {
    const long length = BYTES / VECTOR / omp_get_max_threads() / streams - 64 / VECTOR * 17; /* not a power of two */
    const double started = omp_get_wtime();
#pragma omp parallel
    {
        const bits *share = memory + omp_get_thread_num() * streams * length;
        bits seen = {0};
        for (long pass = 0; pass < PASSES; pass++)
            for (long i = 0; i + 1 < length; i += 2)
                for (long stream = 0; stream < streams; stream++)
                    seen |= share[stream * length + i] | share[stream * length + i + 1];
        for (unsigned i = 0; i < VECTOR / sizeof(long); i++) sink = seen[i];
    }
    return 1e-9 * PASSES * omp_get_max_threads() * streams * length * VECTOR / (omp_get_wtime() - started);
}

static double arithmetic(void) {
    const double started = omp_get_wtime();
#pragma omp parallel
    {
        vec x = (vec){0} + 1 / (sink + 2), sums[SUMS];
        for (int i = 0; i < SUMS; i++) sums[i] = x + (float)i;
        for (long step = 0; step < STEPS; step++)
            _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * x + x;
        for (int i = 0; i < SUMS; i++) x += sums[i];
        for (unsigned i = 0; i < VECTOR / sizeof(float); i++) sink = x[i];
    }
    return 2e-9 * STEPS * SUMS * (VECTOR / sizeof(float)) * omp_get_max_threads() / (omp_get_wtime() - started);
}

int main(void) {
    bits *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    double best = 0;
    for (long streams = 1; streams <= 8; streams *= 2) {
        const double rate = bandwidth(memory, streams);
        if (rate > best) best = rate;
    }
    printf("%f %f\n", best, arithmetic());
}
