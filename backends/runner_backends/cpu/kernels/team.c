/* Runs a list of launches on one team of threads: a single eager call, or a whole graph. */
#include "team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#endif

typedef struct {
    _Alignas(128) atomic_llong value;
} Counter;

struct Team {
    Counter arrivals;
    /* For each thread's share, how many tasks are claimed. Consecutive loops alternate between the two counters, so
       that one can be reset while other threads still use the other. */
    Counter (*taken)[2];
    i64 failure;
};

i64 next_task(Member *me, i64 count) {
    while (me->next >= me->end) {
        if (me->helped == me->size) return -1;
        const i64 owner = (me->index + me->helped) % me->size, first = share_start(me, owner, count);
        const i64 length = share_start(me, owner + 1, count) - first;
        atomic_llong *taken = &me->team->taken[owner][me->meetings & 1].value;
        /* An atomic add stalls the memory reads in flight, so claim half of the remaining tasks at once. */
        const i64 left = length - *taken, bite = ceil_div(left, 2);
        if (left <= 0) {
            me->helped++;
        } else {
            me->next = first + atomic_fetch_add(taken, bite);
            me->end = MIN(me->next + bite, first + length);
        }
    }
    return me->next++;
}

int meet(Member *me) {
    me->meetings++, me->helped = 0;
    atomic_store_explicit(&me->team->taken[me->index][me->meetings & 1].value, 0, memory_order_relaxed);
    atomic_llong *arrivals = &me->team->arrivals.value;
    for (i64 spins = 0, count = atomic_fetch_add(arrivals, 1) + 1; count < me->meetings * me->size; count = *arrivals) {
        if (spins++ < SPINS_BEFORE_YIELDING) PAUSE();
        else sched_yield(); /* the missing thread may be waiting for this core */
    }
    return 0;
}

int fails(Member *me, i64 failure) {
    if (me->index == 0 && failure) me->team->failure = failure;
    meet(me);
    return (me->failure = me->team->failure) != 0;
}

/* The header of a launch. Launches are stored one after another, each followed by its kernel's arguments. */
typedef struct {
    void (*kernel)(const void *, Member *);
    i64 bytes; /* the size of this header and the arguments */
} Launch;

EXPORTED i64 run(const char *launches, i64 bytes, i64 threads) {
    Counter taken[threads][2];
    memset(taken, 0, sizeof taken);
    Team team = {.taken = taken};
#pragma omp parallel num_threads(threads)
    {
        Member me = {&team, omp_get_thread_num(), omp_get_num_threads()};
        for (const char *next = launches; next < launches + bytes && !me.failure;) {
            const Launch *launch = (const Launch *)next;
            next += launch->bytes;
            /* Prefetch the next launch, because the weights have evicted it from every cache. */
            fetch(next, 768);
            launch->kernel(launch + 1, &me);
        }
    }
    return team.failure;
}

/* Returns how many of library.py's INSTRUCTION_SETS this processor supports. */
EXPORTED int instruction_sets(void) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return 1;
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 2;
#if __GNUC__ >= 10 || __clang_major__ >= 9
    if (HAS("avx512bf16")) return 4;
#endif
    return 3;
#else
    return 1;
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
