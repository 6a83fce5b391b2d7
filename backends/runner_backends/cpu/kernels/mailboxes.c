/* Collectives between the ranks of one machine. Each rank has a mailbox in shared memory, with a ring of slots.
 * It posts a message into its own, and collects the message with the same number from everyone's. */
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "tensor.h"

enum { SLOTS = 8, SLOT_BYTES = 1 << 20, PIECE_BYTES = 16 << 10 };
enum { RANK_ENDED = 1, RANK_IS_SILENT, RANKS_DISAGREE }; /* as FAILURES in library.py */
enum { POSTED, COLLECTED };

static const double YIELD_SECONDS = 2e-3, LONGEST_SLEEP = 5e-3;

typedef struct {
    i64 bytes_sent; /* Python reads it here */
    struct {
        _Alignas(128) atomic_llong messages;
    } done[2];
    _Alignas(128) i64 sizes[SLOTS];
    _Alignas(4096) char slots[SLOTS][SLOT_BYTES];
} Mailbox;

EXPORTED const i64 mailbox_sizes[] = {sizeof(Mailbox), SLOTS, SLOT_BYTES};

typedef struct {
    Tensor mailboxes; /* [ranks, bytes] */
    i64 rank, file;   /* while a rank lives, it locks the byte of this file that has its number */
    double timeout_seconds;
    i64 scattered; /* whether each rank gets a part of its own */
    i64 summed;
    Tensor x;      /* [parts, elements]: what is posted, or where it is collected */
    Tensor counts; /* optional: the rows of each part that travel */
    i64 row_bytes, bytes_before; /* the latter were in the earlier messages of a tensor that needs several */
} Message;

INLINE Mailbox *mailbox(const Message *a, i64 rank) { return (Mailbox *)at(&a->mailboxes, rank, 0, 0); }

INLINE i64 part_bytes(const Message *a) { return a->x.shape[1] * a->x.item; }

INLINE i64 bytes_in_use(const Message *a, i64 part) {
    if (!a->counts.data) return part_bytes(a);
    return MAX(0, MIN(integer(&a->counts, part, 0) * a->row_bytes - a->bytes_before, part_bytes(a)));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int is_alive(const Message *a, i64 rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
    return fcntl(a->file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Waits until a rank has done that many messages. It spins, then yields, and then sleeps for ever longer. */
static i64 wait_for(const Message *a, i64 rank, int what, i64 messages) {
    const atomic_llong *done = &mailbox(a, rank)->done[what].messages;
    for (i64 spins = 0; *done < messages && spins < SPINS_BEFORE_YIELDING; spins++) PAUSE();
    for (const double start = *done < messages ? now() : 0; *done < messages;) {
        const double waited = now() - start;
        if (waited < YIELD_SECONDS) {
            sched_yield();
            continue;
        }
        if (!is_alive(a, rank) && *done < messages) return RANK_ENDED;
        if (waited > a->timeout_seconds) return RANK_IS_SILENT;
        nanosleep(&(struct timespec){.tv_nsec = 1e9 * MIN(waited / 32, LONGEST_SLEEP)}, NULL);
    }
    return 0;
}

/* Returns 0, or a failure with the rank that caused it. */
static i64 wait_for_all(const Message *a, int what, i64 messages) {
    const i64 slot = (messages - 1) % SLOTS;
    for (i64 rank = 0; rank < a->mailboxes.shape[0]; rank++) {
        i64 failure = wait_for(a, rank, what, messages);
        if (!failure && what == POSTED && mailbox(a, rank)->sizes[slot] != mailbox(a, a->rank)->sizes[slot])
            failure = RANKS_DISAGREE;
        if (failure) return rank << 8 | failure;
    }
    return 0;
}

KERNEL(post_message, Message) {
    Mailbox *own = mailbox(a, a->rank);
    const i64 number = own->done[POSTED].messages, size = part_bytes(a), pieces = ceil_div(size, PIECE_BYTES);
    if (fails(me, me->index ? 0 : wait_for_all(a, COLLECTED, number + 1 - SLOTS))) return;
    EACH_ROW(task, a->x.shape[0] * pieces) {
        const i64 part = task / pieces, start = task % pieces * PIECE_BYTES;
        const i64 length = MIN(bytes_in_use(a, part) - start, PIECE_BYTES);
        if (length > 0) memcpy(own->slots[number % SLOTS] + part * size + start, at(&a->x, part, 0, 0) + start, length);
    }
    if (me->index == 0) {
        for (i64 rank = 0; rank < a->mailboxes.shape[0]; rank++)
            if (rank != a->rank) own->bytes_sent += bytes_in_use(a, a->scattered ? rank : 0);
        own->sizes[number % SLOTS] = a->x.shape[0] * size;
        own->done[POSTED].messages = number + 1;
    }
    meet(me);
}

/* Where a rank's message for this one lies. */
INLINE const char *sent_by(const Message *a, i64 rank, i64 number) {
    return mailbox(a, rank)->slots[number % SLOTS] + a->scattered * a->rank * part_bytes(a);
}

/* Every rank adds in the same order, so all get the same bits. */
static void add_piece(const Message *a, i64 number, i64 start) {
    const i64 count = MIN(part_bytes(a) - start, PIECE_BYTES) / a->x.item, padded = round_up(count, LANES);
    float *total = scratch(2 * padded), *term = total + padded;
    widen(total, sent_by(a, 0, number) + start, a->x.dtype, count);
    for (i64 rank = 1; rank < a->mailboxes.shape[0]; rank++) {
        widen(term, sent_by(a, rank, number) + start, a->x.dtype, count);
        for (i64 i = 0; i < count; i += LANES) VEC(total + i) += VEC(term + i);
    }
    narrow(a->x.data + start, total, a->x.dtype, count);
}

KERNEL(collect_message, Message) {
    Mailbox *own = mailbox(a, a->rank);
    const i64 number = own->done[COLLECTED].messages, pieces = ceil_div(part_bytes(a), PIECE_BYTES);
    if (fails(me, me->index ? 0 : wait_for_all(a, POSTED, number + 1))) return;
    EACH_ROW(task, a->x.shape[0] * pieces) {
        const i64 rank = task / pieces, start = task % pieces * PIECE_BYTES;
        const i64 length = MIN(bytes_in_use(a, rank) - start, PIECE_BYTES);
        if (a->summed) add_piece(a, number, start);
        else if (length > 0) memcpy(at(&a->x, rank, 0, 0) + start, sent_by(a, rank, number) + start, length);
    }
    if (me->index == 0) own->done[COLLECTED].messages = number + 1;
    meet(me);
}
