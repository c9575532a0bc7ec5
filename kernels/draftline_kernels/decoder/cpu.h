/* Dense decoder layers, one after another. */
#pragma once

#include "../attention/cpu.h"
#include "../matmul/cpu.h"
#include "../norm/cpu.h"
#include "../rotary/cpu.h"

static int project(const Product *product, const float *x, const float *residual, float *out, int rows, int depth,
                   int columns, int gated) {
    return matmul(&(MatmulArgs){x, product->weights, product->scales, product->bias, residual, out, rows, depth,
                                columns, product->format, gated});
}

static int decoder(const DecoderArgs *a) {
    PagedArgs p = a->paged;
    const int rows = p.rows, hidden = a->hidden, attended = p.heads * p.head_dim;
    const int qkv = attended + 2 * p.kv_heads * p.head_dim;
    for (int index = 0; index < a->count; index++) {
        const DecoderLayer *layer = &a->layers[index];
        p.keys = a->caches[2 * index];
        p.values = a->caches[2 * index + 1];
        if (norm(&(NormArgs){a->x, layer->input_norm, a->normed, rows, hidden, a->eps}) ||
            project(&layer->qkv, a->normed, NULL, p.qkv, rows, hidden, qkv, 0) ||
            rotary(&(RotaryArgs){p, a->cos, a->sin, layer->q_norm, layer->k_norm, a->eps}) ||
            attention(&(AttentionArgs){p, a->wide, layer->window, 0, 0}) ||
            project(&layer->output, a->wide, a->x, a->x, rows, attended, hidden, 0) ||
            norm(&(NormArgs){a->x, layer->mlp_norm, a->normed, rows, hidden, a->eps}) ||
            project(&layer->gate_up, a->normed, NULL, a->wide, rows, hidden, a->inner, 1) ||
            project(&layer->down, a->wide, a->x, a->x, rows, a->inner, hidden, 0))
            return -1;
    }
    return 0;
}
