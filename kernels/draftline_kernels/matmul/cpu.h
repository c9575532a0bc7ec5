/* out = x @ weights.T: weights stay as stored and are widened in registers.
 *
 * Every output is summed in the same order whatever the number of rows, so a row's result never depends on
 * its batch. */
#pragma once

#include "passes.h"

enum {
    CHUNK = WIDTH == 16 ? 128 : 256, /* inputs per pass: a chunk of a panel stays in the first-level cache */
    GROUP_ROWS = 168, /* rows per reading of the weights: their inputs stay in the outer caches */
    PREFETCH_BYTES = 1536,
    MANY_BLOCKS = 4, /* so many share one widening of the weights */
};

_Static_assert(2ll * CHUNK * INT8_MAX * INT16_MAX <= INT32_MAX, "a pass's integer sums must fit");

typedef struct {
    const MatmulArgs *args;
    int first_row, rows, blocks, shares_widening;
    int depth; /* as the panels have it */
    size_t plane;
    int block_starts[GROUP_ROWS / BLOCK_ROWS + 2];
    float *x;     /* [chunks, blocks, inputs of the chunk, rows of the block] */
    float *units; /* [chunks, rows] */
} Group;

/* Rounds `count` inputs to 16-bit integers, and writes `pairs` pairs of them. Returns what those integers count. */
static float round_inputs(const float *from, int count, float *to, int pairs, int stride) {
    Floats most = splat(1e-30f);
    for (int k = 0; k < count; k += WIDTH) {
        Floats size = (Floats)((Bits)load_some(from + k, count - k, 0) & 0x7fffffffu);
        most = where(size > most, size, most);
    }
    const float top = max_lanes(most);
    Shorts rounded[2 * CHUNK / WIDTH];
    for (int k = 0; k < 2 * pairs; k += WIDTH) {
        Floats scaled = k < count ? load_some(from + k, count - k, 0) * (INT16_MAX / top) : splat(0);
        rounded[k / WIDTH] = __builtin_convertvector((Ints)(scaled + ROUNDER), Shorts);
    }
    for (int k = 0; k < pairs; k++) memcpy(to + k * stride, (const char *)rounded + 4 * k, 4);
    return top / INT16_MAX;
}

static void pack_inputs(void *context, int chunk) {
    const Group *group = context;
    const int depth = group->args->depth, start = chunk * CHUNK, count = MIN(CHUNK, group->depth - start);
    for (int block = 0; block < group->blocks; block++) {
        const int first = group->block_starts[block], rows = group->block_starts[block + 1] - first;
        float *to = group->x + (size_t)start * group->rows + first * count;
        for (int row = 0; row < rows; row++) {
            const float *from = group->args->x + (size_t)(group->first_row + first + row) * depth;
            if (group->args->format == INT8)
                group->units[chunk * group->rows + first + row] =
                    round_inputs(from + 2 * start, MIN(2 * count, depth - 2 * start), to + row, count, rows);
            else
                for (int k = 0; k < count; k++) to[k * rows + row] = start + k < depth ? from[start + k] : 0;
        }
    }
}

/* A gated panel holds gate, up, gate, up, and gives two vectors of silu(gate) * up. */
static void finish_row(const MatmulArgs *a, int panel, int row, Floats *sums) {
    const int vectors = a->gated ? 2 : 4;
    if (a->scales)
        for (int v = 0; v < 4; v++) sums[v] *= load(a->scales + panel * PANEL + v * WIDTH);
    if (a->bias)
        for (int v = 0; v < 4; v++) sums[v] += load(a->bias + panel * PANEL + v * WIDTH);
    for (int v = 0; v < vectors; v++) {
        const int column = (panel * vectors + v) * WIDTH, left = a->columns - column;
        if (left <= 0) break;
        const size_t at = (size_t)row * a->columns + column;
        Floats result = a->gated ? sums[2 * v] / (1.0f + vector_exp(-sums[2 * v])) * sums[2 * v + 1] : sums[v];
        if (a->residual) result += load_some(a->residual + at, left, 0);
        store_some(a->out + at, result, left);
    }
}

INLINE void multiply_block(const Group *group, int panel, int start, int block, int half, Pass *pass, Floats *sums) {
    const int format = group->args->format, half_bytes = HALF * stored_bytes(format);
    const int first = group->block_starts[block], rows = group->block_starts[block + 1] - first;
    if (half && rows <= WHOLE_PANEL_ROWS && !group->shares_widening) return;
    const int chunk_bytes = pass->count / 2 * half_bytes;
    pass->x = group->x + (size_t)start * group->rows + first * pass->count;
    pass->units = group->units + start / CHUNK * group->rows + first;
    pass->sums = sums + 4 * first + 2 * half;
    pass->weights = (const char *)group->args->weights + ((size_t)panel * group->depth + start) / 2 * half_bytes +
                    2 * half * pass->plane;
    /* The blocks share the fetching of the next chunk, so that memory works while they compute. */
    const int share_bytes = pass->count / INPUT_STEP * pass->ahead_step;
    pass->ahead = pass->weights + (group->blocks == 1 ? PREFETCH_BYTES : chunk_bytes + block * share_bytes);
    if (!group->shares_widening) run_any_pass(pass, format, rows);
    else if (block == 0) run_widening_pass(pass, format);
    else run_any_wide_pass(pass, rows);
}

static void multiply_panel(void *context, int panel) {
    const Group *group = context;
    const int step_bytes = INPUT_STEP / 2 * HALF * stored_bytes(group->args->format);
    Floats sums[GROUP_ROWS * 4], wide[CHUNK * 2];
    memset(sums, 0, group->rows * 4 * sizeof sums[0]);
    Pass pass = {.plane = group->plane, .wide = wide, .ahead_step = CEIL_DIV(step_bytes, group->blocks)};
    for (int start = 0; start < group->depth; start += CHUNK) {
        pass.count = MIN(CHUNK, group->depth - start);
        if (group->shares_widening) /* only half a wide panel fits the first-level cache */
            for (int half = 0; half < 2; half++)
                for (int block = 0; block < group->blocks; block++)
                    multiply_block(group, panel, start, block, half, &pass, sums);
        else
            for (int block = 0; block < group->blocks; block++)
                for (int half = 0; half < 2; half++) multiply_block(group, panel, start, block, half, &pass, sums);
    }
    for (int row = 0; row < group->rows; row++) finish_row(group->args, panel, group->first_row + row, sums + 4 * row);
}

/* As evenly as can be, except that a block that widens the weights is full. */
static void divide_rows(Group *group) {
    const int format = group->args->format, blocks = group->blocks = CEIL_DIV(group->rows, BLOCK_ROWS);
    const int full = group->shares_widening =
        blocks >= MANY_BLOCKS && (format == BFLOAT16 || format == FLOAT16) && group->depth % WIDE_STEP == 0;
    const int first = full * BLOCK_ROWS;
    for (int block = 1; block <= blocks; block++)
        group->block_starts[block] = first + (group->rows - first) * (block - full) / (blocks - full);
}

static int matmul(const MatmulArgs *a) {
    const int panels = CEIL_DIV(a->columns, a->gated ? PANEL / 2 : PANEL), groups = CEIL_DIV(a->rows, GROUP_ROWS);
    const int depth = padded(a->format == INT8 ? CEIL_DIV(a->depth, 2) : a->depth), chunks = CEIL_DIV(depth, CHUNK);
    for (int index = 0; index < groups; index++) {
        Group group = {.args = a, .first_row = a->rows * index / groups, .depth = depth};
        group.rows = a->rows * (index + 1) / groups - group.first_row;
        group.plane = plane_bytes(panels, depth, stored_bytes(a->format));
        divide_rows(&group);
        const size_t inputs = (size_t)group.rows * depth;
        if (!(group.x = scratch((inputs + chunks * group.rows) * sizeof(float)))) return -1;
        group.units = group.x + inputs;
        parallel_for(pack_inputs, &group, chunks, inputs);
        parallel_for(multiply_panel, &group, panels, inputs * a->columns);
    }
    return 0;
}
