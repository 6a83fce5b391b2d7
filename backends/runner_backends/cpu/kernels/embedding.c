/* Looks embeddings up in the packed layouts, so that a table tied to the output layer is stored only once. */
#include "codes.h"

typedef struct {
    Tensor out, ids, weight;
} Embedding;

INLINE i64 id_of(const Embedding *a, i64 token) {
    return within(integer(&a->ids, token, 0), a->weight.shape[1] * PANEL);
}

/* Returns where a panel stores an output, if outputs half a panel apart lie side by side. It inverts `lane_of`. */
INLINE i64 interleaved(i64 column) { return column % LANES * 2 + column / LANES; }

KERNEL(packed_embedding, Embedding) {
    const i64 item = a->weight.item, twos = packed_in_twos(&a->weight);
    EACH_ROW(token, a->out.shape[0]) {
        i64 id = id_of(a, token), column = id % PANEL;
        if (twos) column *= 2;
        else if (a->weight.dtype == BFLOAT16) column = interleaved(column);
        const char *source = at(&a->weight, 0, id / PANEL, 0) + column * item;
        char *out = at(&a->out, token, 0, 0);
        for (i64 i = 0; i < a->out.shape[1]; i++) {
            if (item == 2) ((uint16_t *)out)[i] = ((const uint16_t *)source)[(i & ~twos) * PANEL + (i & twos)];
            else ((uint32_t *)out)[i] = ((const uint32_t *)source)[i * PANEL];
        }
    }
}

typedef struct {
    Embedding table; /* `out` is float32 */
    Tensor scales;
    i64 span;
    Quantization quantization;
} QuantizedEmbedding;

/* Returns an output's value before its zero point and scale. `index` counts the padding of earlier segments too. */
static float stored_value(const Tensor *weight, const Quantization *q, i64 id, i64 index) {
    const i64 kind = q->kind, codes = codes_in_word(kind), column = id % PANEL;
    const char *term = at(weight, 0, id / PANEL, kind ? index / codes : index);
    if (weight->dtype == INT8) return (int8_t)term[column];
    if (weight->dtype == FLOAT8) {
        Columns values;
        load_term(FLOAT8, term, values);
        return ((float *)values)[column] * FLOAT8_INPUT_GAIN;
    }
    const uint32_t word = ((const uint32_t *)term)[column];
    if (kind == BYTES) return word >> 8 * (index % codes) & 255;
    const uint32_t code = word >> 4 * (index % codes) & 15;
    return kind == LEVELS ? q->levels[code] : code;
}

KERNEL(quantized_embedding, QuantizedEmbedding) {
    const Quantization *q = &a->quantization;
    const i64 size = a->table.out.shape[1], padded = q->kind ? round_up(a->span, codes_in_word(q->kind)) : a->span;
    EACH_ROW(token, a->table.out.shape[0]) {
        const i64 id = id_of(&a->table, token), panel = id / PANEL, column = id % PANEL;
        float *out = (float *)at(&a->table.out, token, 0, 0);
        const float unit = q->output_scales.data ? ((const float *)at(&q->output_scales, 0, panel, 0))[column] : 1;
        for (i64 segment = 0; segment * a->span < size; segment++) {
            const i64 group = MIN(segment, a->scales.shape[2] - 1);
            Columns scales;
            widen_scales(a->scales.dtype, at(&a->scales, 0, panel, group), scales);
            const float scale = ((float *)scales)[column] * (float)q->unit;
            const float zero = q->zero_points.data ? (uint8_t)at(&q->zero_points, 0, panel, group)[column] : q->offset;
            for (i64 i = 0; i < MIN(a->span, size - segment * a->span); i++)
                *out++ = (stored_value(&a->table.weight, q, id, segment * padded + i) - zero) * scale * unit;
        }
    }
}
