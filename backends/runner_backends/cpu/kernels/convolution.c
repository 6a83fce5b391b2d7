/* The causal convolution of recurrent layers. A task takes one request's tokens, for a slab of channels. */
#include "slots.h"

enum { SLAB = 512, FETCH_LEAD = 4 };

/* `windows` is [blocks, width - 1, channels, 1], so that its channels may lie apart. */
typedef struct {
    Tensor out, x, weight, bias, windows;
    Slots slots;
    i64 silu;
} Convolve;

INLINE void copy_as(const i64 item, char *to, i64 to_stride, const char *from, i64 from_stride, i64 count) {
    for (i64 i = 0; i < count; i++) memcpy(to + i * to_stride * item, from + i * from_stride * item, item);
}

/* Copies `count` channels of one entry between a window and a float32 row. */
INLINE void move_entry(const int stores, const Tensor *windows, char *entry, float *row, i64 count) {
    char buffer[SLAB * sizeof(float)];
    const i64 stride = windows->stride[2];
    char *dense = stride == 1 ? entry : buffer;
    if (stores) narrow(dense, row, windows->dtype, count);
    if (stride != 1 && windows->item == 2) {
        if (stores) copy_as(2, entry, stride, dense, 1, count);
        else copy_as(2, dense, 1, entry, stride, count);
    } else if (stride != 1) {
        if (stores) copy_as(4, entry, stride, dense, 1, count);
        else copy_as(4, dense, 1, entry, stride, count);
    }
    if (!stores) widen(row, dense, windows->dtype, count);
}

INLINE void move_window(const int stores, const Tensor *windows, char *block, i64 channel, i64 count, float *rows[]) {
    for (i64 i = 0; i < windows->shape[1]; i++) {
        char *entry = block + (i * windows->stride[1] + channel * windows->stride[2]) * windows->item;
        move_entry(stores, windows, entry, rows[i], count);
    }
}

/* `filter` has the slab's weights and then its bias. `memory` has room for as many rows. */
static void convolve_slab(const Convolve *a, i64 request, i64 channel, i64 count, const float *filter, float *memory) {
    const i64 width = a->weight.shape[0], end = first_token(&a->slots, request + 1);
    float *inputs[width], *result = memory + width * SLAB; /* the inputs are oldest first */
    for (i64 i = 0; i < width; i++) inputs[i] = memory + i * SLAB;
    char *source = named_block(&a->windows, &a->slots.sources, request);
    if (source) move_window(0, &a->windows, source, channel, count, inputs);
    else memset(memory, 0, width * SLAB * sizeof(float));
    for (i64 token = first_token(&a->slots, request); token < end; token++) {
        if (token + FETCH_LEAD < end) fetch_far(at(&a->x, token + FETCH_LEAD, channel, 0), count * a->x.item);
        widen(inputs[width - 1], at(&a->x, token, channel, 0), a->x.dtype, count);
        for (i64 c = 0; c < count; c += LANES) {
            vec sum = VEC(filter + width * SLAB + c);
            for (i64 i = 0; i < width; i++) sum += VEC(inputs[i] + c) * VEC(filter + i * SLAB + c);
            if (a->silu) sum *= vsigmoid(sum);
            VEC(result + c) = sum;
        }
        narrow(at(&a->out, token, channel, 0), result, a->out.dtype, count);
        float *oldest = inputs[0];
        for (i64 i = 0; i + 1 < width; i++) inputs[i] = inputs[i + 1];
        inputs[width - 1] = oldest;
        char *target = named_block(&a->windows, &a->slots.targets, token);
        if (target) move_window(1, &a->windows, target, channel, count, inputs);
    }
}

KERNEL(convolve, Convolve) {
    const i64 requests = requests_of(&a->slots), width = a->weight.shape[0], channels = a->x.shape[1];
    float *filter = scratch(2 * (width + 1) * SLAB), *bias = filter + width * SLAB;
    i64 loaded = -1;
    if (me->index == 0) clear_padding(&a->out, &a->slots);
    EACH_TASK(task, ceil_div(channels, SLAB) * requests) {
        const i64 request = task % requests, channel = task / requests * SLAB, count = MIN(SLAB, channels - channel);
        if (first_token(&a->slots, request) >= first_token(&a->slots, request + 1)) continue;
        if (loaded != channel) {
            for (i64 i = 0; i < width; i++) widen(filter + i * SLAB, at(&a->weight, i, channel, 0), FLOAT32, count);
            if (a->bias.data) widen(bias, at(&a->bias, channel, 0, 0), FLOAT32, count);
            else memset(bias, 0, SLAB * sizeof(float));
            loaded = channel;
        }
        convolve_slab(a, request, channel, count, filter, bias + SLAB);
    }
}
