/* Prints how fast all cores together read memory (GB/s), and multiply and add into float32 (GFLOP/s). */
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
enum { BYTES = 1 << 30, PASSES = 5, AHEAD = 4096, SUMS = VECTOR == 64 ? 24 : 12, STEPS = 20000000 };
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
                for (long stream = 0; stream < streams; stream++) {
                    const bits *two = share + stream * length + i;
                    for (int j = 0; j < 2 * VECTOR; j += 64) __builtin_prefetch((const char *)two + AHEAD + j);
                    seen |= two[0] | two[1];
                }
        for (unsigned i = 0; i < VECTOR / sizeof(long); i++) sink = seen[i];
    }
    return 1e-9 * PASSES * omp_get_max_threads() * streams * length * VECTOR / (omp_get_wtime() - started);
}

#define EACH_SUM _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) /* unrolled, so they stay in registers */
#define MULTIPLY_ADD(sum, x) sum = sum * x + x
#define ADD_TWO_BFLOAT16_PRODUCTS(sum, x) __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x))

/* Defines a function that times an operation, which does `flops` in each lane. */
#define ARITHMETIC(name, operation, flops) \
    static double name(void) { \
        const double started = omp_get_wtime(); \
        _Pragma("omp parallel") { \
            vec x = (vec){0} + 1 / (sink + 2), sums[SUMS]; \
            EACH_SUM sums[i] = x + (float)i; \
            for (long step = 0; step < STEPS; step++) EACH_SUM operation(sums[i], x); \
            EACH_SUM x += sums[i]; \
            for (unsigned i = 0; i < VECTOR / sizeof(float); i++) sink = x[i]; \
        } \
        const double lanes = VECTOR / sizeof(float) * omp_get_max_threads(); \
        return 1e-9 * flops * STEPS * SUMS * lanes / (omp_get_wtime() - started); \
    }

ARITHMETIC(in_float32, MULTIPLY_ADD, 2)
#ifdef __AVX512BF16__
ARITHMETIC(in_bfloat16, ADD_TWO_BFLOAT16_PRODUCTS, 4)
#else
#define in_bfloat16() 0
#endif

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
    const double plain = in_float32(), paired = in_bfloat16();
    printf("%f %f\n", best, paired > plain ? paired : plain);
}
