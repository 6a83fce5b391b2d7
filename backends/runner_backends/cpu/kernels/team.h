/* How a team of threads shares a kernel's work. OpenMP only provides the threads. Its barrier makes a system call, and
   a decode step has hundreds of barriers, so we use a spinning barrier of our own. */
#pragma once
#include "vector.h"

#define EXPORTED __attribute__((visibility("default")))

#if defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define PAUSE() __asm__ volatile("yield")
#else
#define PAUSE()
#endif

enum { SPINS_BEFORE_YIELDING = 2000 };

typedef struct Team Team;

/* One thread's state. */
typedef struct {
    Team *team;
    i64 index, size; /* this thread's index, and the number of threads */
    i64 meetings;    /* barriers passed */
    i64 helped;      /* how many threads' shares it has found empty in the current loop */
    i64 next, end;   /* the range of tasks that it has claimed but not begun */
    i64 failure;     /* see `fails` */
} Member;

/* Declares a kernel. It takes one struct of Tensor, i64 and double fields, in the order that Python passes them. Every
   thread of the team calls it, and all must run the same loops, since each loop ends in a barrier. */
#define KERNEL(name, Arguments) EXPORTED void name(const Arguments *a, Member *me)

/* Parallel loops over the indices below `count`. Both give each thread a contiguous share, and end in a barrier.
   EACH_TASK adds work stealing: a thread that has finished its share takes what is left of the others'. */
#define EACH_ROW(i, count) \
    for (i64 i = share_start(me, me->index, count), end_ = share_start(me, me->index + 1, count); \
         i < end_ || meet(me); i++)
#define EACH_TASK(i, count) for (i64 i; (i = next_task(me, count)) >= 0 || meet(me);)

INLINE i64 share_start(const Member *me, i64 index, i64 count) { return ceil_div(count * index, me->size); }

/* Returns this thread's next task, or -1 when all are claimed. */
i64 next_task(Member *me, i64 count);

/* The barrier: waits for the whole team. Returns 0, which ends the loops above. */
int meet(Member *me);

/* A barrier at which the first thread may report a failure. If it does, all get a true result and must leave the kernel.
   `run` then skips the remaining launches, and returns the failure. Otherwise the kernel must have another barrier. */
int fails(Member *me, i64 failure);

/* Returns this thread's scratch memory, which is valid until the thread calls this again. */
float *scratch(i64 floats);
