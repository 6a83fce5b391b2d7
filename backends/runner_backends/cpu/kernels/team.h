/* How threads share a kernel's work. OpenMP only provides the threads: its barrier makes a system call,
   and a decode step has hundreds of them. */
#pragma once
#include "vector.h"

#define EXPORTED __attribute__((visibility("default")))

typedef struct Team Team;

typedef struct {
    Team *team;
    i64 index, size; /* this thread, and how many there are */
    i64 meetings;    /* barriers passed */
    i64 helped;      /* shares that it has seen finished in the current loop */
    i64 next, end;   /* tasks that it has taken and not begun */
} Member;

/* A kernel takes one struct of Tensor, i64 and double fields, in the order that Python passes them.
   Every thread of the team calls it, and all must reach the same loops. */
#define KERNEL(name, Arguments) EXPORTED void name(const Arguments *a, Member *me)

/* Both loops give each thread a contiguous share of the indices below `count`, and end in a barrier.
   In the second, a thread that has finished its share goes on with what is left of the others'. */
#define EACH_ROW(i, count) \
    for (i64 i = share_start(me, me->index, count), end_ = share_start(me, me->index + 1, count); \
         i < end_ || meet(me); i++)
#define EACH_TASK(i, count) for (i64 i; (i = next_task(me, count)) >= 0 || meet(me);)

INLINE i64 share_start(const Member *me, i64 index, i64 count) { return ceil_div(count * index, me->size); }

/* -1 when all are taken. */
i64 next_task(Member *me, i64 count);

/* Waits for the whole team. Returns 0, which ends a loop. */
int meet(Member *me);

/* This thread's working memory, valid until its next call. */
float *scratch(i64 floats);
