/* Prefetching for attention. Decoding waits for memory, which stays busy only if every loop asks it for a line now and
   then: a burst of prefetches stalls the loop that issues it. So the lines of the coming entries are listed first, and
   each loop then takes a few. */
#pragma once
#include "attention.h"

enum { LINE = 64, LINES_AT_ONCE = 8 };

/* Loops over narrower vectors have more steps. Two to the power of this many steps share a line. */
enum { NARROW = sizeof(vec) < LINE };

typedef const char *Line;

typedef struct {
    Line *next, *end; /* `most_taken` harmless lines follow the end */
} Lines;

/* No loop takes more lines than this at once. */
INLINE i64 most_taken(const Attention *a) { return MAX(a->query.shape[2], CHUNK); }

/* Entries that lie further apart are no cache. They were only just computed, and are not prefetched. */
INLINE i64 widest_entry(const Attention *a) { return 4 * (a->query.shape[2] + a->values.shape[3]) + LINE; }

/* The room that `list_lines` needs. */
INLINE i64 most_lines(const Attention *a) {
    return CHUNK * (widest_entry(a) / LINE + 2) + most_taken(a) + LINES_AT_ONCE;
}

/* Lists the lines of the next `count` entries of `t->unfetched`, which are at most a chunk. */
static inline Lines list_lines(const Attention *a, Task *t, i64 count, Line *room) {
    const i64 entry = a->values.stride[2] * a->values.item;
    const Tensor *leading = a->keys.data < a->values.data ? &a->keys : &a->values;
    Line *end = room;
    for (Keys *keys = t->unfetched; keys < t->unfetched + 2 && entry <= widest_entry(a); keys++) {
        for (Place place; count > 0 && keys->first < keys->end;) {
            const i64 found = find_run(a, keys, &place), run = MIN(found, count), lines = ceil_div(run * entry, LINE);
            const char *start = at(leading, place.block, keys->kv_head, place.offset);
            for (i64 i = 0; i < lines; i += LINES_AT_ONCE)
                UNROLL for (int j = 0; j < LINES_AT_ONCE; j++) end[i + j] = start + (i + j) * LINE;
            keys->first += run, count -= run, end += lines;
        }
    }
    for (i64 i = 0, spare = most_taken(a); i < spare; i++) end[i] = (Line)room;
    return (Lines){room, end};
}

/* Returns `count` lines for the caller to prefetch. */
INLINE const Line *take_lines(Lines *lines, i64 count) {
    const Line *taken = lines->next;
    lines->next = MIN(lines->next + count, lines->end);
    return taken;
}

INLINE void fetch_lines(Lines *lines, i64 count) {
    if (lines->next == lines->end) return;
    const Line *taken = take_lines(lines, count);
    for (i64 i = 0; i < count; i++) fetch_far(taken[i], 1);
}

INLINE void fetch_remaining(Lines *lines) { fetch_lines(lines, lines->end - lines->next); }
