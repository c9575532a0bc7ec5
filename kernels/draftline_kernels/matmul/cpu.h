/* out = x @ weights.T for few rows: weights stay as stored and are widened in registers.
 *
 * A panel is four vectors of output columns. It lies in four planes that are far apart, one for the even and
 * one for the odd inputs of each half of it: a core reads several streams a quarter faster than one. Every
 * output is summed in the same order whatever the number of rows, so a row's result never depends on
 * its batch. */
#pragma once

/* Half a panel takes two accumulators a row, beside two weights, an input and a mask. AVX2 has sixteen
 * registers; AVX-512 and NEON have thirty-two, but NEON loads several inputs at once. */
#if WIDTH == 16
enum { BLOCK_ROWS = 14, WHOLE_PANEL_ROWS = 6 };
#elif WIDTH == 8
enum { BLOCK_ROWS = 6, WHOLE_PANEL_ROWS = 2 };
#else
enum { BLOCK_ROWS = 8, WHOLE_PANEL_ROWS = 4 };
#endif

enum {
    PANEL = 4 * WIDTH,
    HALF = 2 * WIDTH,
    CHUNK = WIDTH == 16 ? 128 : 256, /* inputs per pass: a chunk of a panel stays in the first-level cache */
    GROUP_ROWS = 168, /* rows per reading of the weights: their inputs stay in the outer caches */
    PREFETCH_BYTES = 1536,
};

INLINE int stored_bytes(int format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }

INLINE int padded(int depth) { return CEIL_DIV(depth, INPUT_STEP) * INPUT_STEP; }

INLINE size_t plane_bytes(int panels, int depth, int bytes) { return (size_t)panels * padded(depth) / 2 * HALF * bytes; }

INLINE void pack_panel_of(const PackArgs *a, size_t panel, const int bytes) {
    static const char zeros[4];
    const int step = 64 / bytes, depth = padded(a->depth); /* a cache line of each column at a time */
    const size_t plane = plane_bytes(a->panels, depth, bytes);
    for (int start = 0; start < depth; start += step)
        for (int place = 0; place < PANEL; place++) {
            const char *column = a->sources[panel * PANEL + place];
            char *to = a->packed + place / HALF * 2 * plane + (panel * depth / 2 * HALF + place % HALF) * bytes;
            for (size_t k = start; k < (size_t)MIN(start + step, depth); k++)
                memcpy(to + k % 2 * plane + k / 2 * HALF * bytes,
                       column && k < (size_t)a->depth ? column + k * bytes : zeros, bytes);
        }
}

static void pack_panel(void *context, int panel) {
    const PackArgs *a = context;
    if (stored_bytes(a->format) == 1) pack_panel_of(a, panel, 1);
    else if (stored_bytes(a->format) == 2) pack_panel_of(a, panel, 2);
    else pack_panel_of(a, panel, 4);
}

static int pack(const PackArgs *a) {
    parallel_for(pack_panel, (void *)a, a->panels, (size_t)a->panels * PANEL * a->depth);
    return 0;
}

INLINE void load_half_panel(const char *from, int format, Floats *first, Floats *second) {
    if (format == BFLOAT16) { /* interleaved, so that widening is one shift and one mask */
        Bits pairs = (Bits)load(from);
        *first = (Floats)(pairs << 16);
        *second = (Floats)(pairs & 0xffff0000u);
    } else if (format == FLOAT16) {
        *first = load_float16(from);
        *second = load_float16(from + 2 * WIDTH);
    } else if (format == INT8) {
        *first = load_int8(from);
        *second = load_int8(from + WIDTH);
    } else {
        *first = load(from);
        *second = load(from + 4 * WIDTH);
    }
}

typedef struct {
    const char *weights; /* at this chunk, in this half's plane of even inputs */
    size_t plane;        /* bytes from one plane to the next */
    const float *x;      /* [count, rows] */
    Floats *sums;        /* [rows, 4], at this half */
    int count;
    const char *ahead; /* the weights to prefetch meanwhile, in the same plane */
    int ahead_step;
} Pass;

INLINE void run_pass(const Pass *pass, const int format, const int rows) {
    const int halves = rows <= WHOLE_PANEL_ROWS ? 2 : 1, half_bytes = HALF * stored_bytes(format);
    const int step_bytes = INPUT_STEP / 2 * half_bytes, ahead_step = pass->ahead_step;
    Floats sums[BLOCK_ROWS][4];
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < 2 * halves; v++) sums[row][v] = splat(0);
    const char *weights = pass->weights, *ahead = pass->ahead;
    const size_t plane = pass->plane;
    const float *x = pass->x;
    for (int left = pass->count; left; left -= INPUT_STEP, weights += step_bytes, ahead += ahead_step) {
        UNROLL for (int k = 0; k < INPUT_STEP; k++, x += rows) {
            Floats w[4];
            UNROLL for (int half = 0; half < halves; half++) {
                const size_t at = (2 * half + k % 2) * plane + k / 2 * half_bytes;
                UNROLL for (int line = 0; line < half_bytes; line += 64)
                    if (k / 2 * half_bytes % 64 == 0) __builtin_prefetch(ahead + at + line);
                load_half_panel(weights + at, format, &w[2 * half], &w[2 * half + 1]);
            }
            UNROLL for (int row = 0; row < rows; row++) {
                Floats input = splat(x[row]);
                UNROLL for (int v = 0; v < 2 * halves; v++) accumulate(&sums[row][v], w[v], input);
            }
            __asm__ volatile("" ::: "memory"); /* or the next input's loads come early, and sums are spilled */
        }
    }
    Floats *total = pass->sums;
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < 2 * halves; v++)
        total[4 * row + v] += sums[row][v];
}

/* A copy of the loop for each format and number of rows, so that its sums live in registers. */
#define ROWS_CASE(n) \
    case n: \
        if (n <= BLOCK_ROWS) run_pass(pass, format, MIN(n, BLOCK_ROWS)); \
        break;

INLINE void run_pass_in_format(const Pass *pass, const int format, int rows) {
    switch (rows) {
        ROWS_CASE(1) ROWS_CASE(2) ROWS_CASE(3) ROWS_CASE(4) ROWS_CASE(5) ROWS_CASE(6) ROWS_CASE(7)
        ROWS_CASE(8) ROWS_CASE(9) ROWS_CASE(10) ROWS_CASE(11) ROWS_CASE(12) ROWS_CASE(13) ROWS_CASE(14)
    }
}

static __attribute__((noinline)) void run_any_pass(const Pass *pass, int format, int rows) {
    if (format == BFLOAT16) run_pass_in_format(pass, BFLOAT16, rows);
    else if (format == FLOAT16) run_pass_in_format(pass, FLOAT16, rows);
    else if (format == INT8) run_pass_in_format(pass, INT8, rows);
    else run_pass_in_format(pass, FLOAT32, rows);
}

typedef struct {
    const MatmulArgs *args;
    int first_row, rows, blocks;
    size_t plane;
    int block_starts[GROUP_ROWS / BLOCK_ROWS + 2];
    float *x; /* [chunks, blocks, inputs of the chunk, rows of the block] */
} Group;

static void pack_inputs(void *context, int chunk) {
    const Group *group = context;
    const int depth = group->args->depth, start = chunk * CHUNK, count = MIN(CHUNK, padded(depth) - start);
    for (int block = 0; block < group->blocks; block++) {
        const int first = group->block_starts[block], rows = group->block_starts[block + 1] - first;
        float *to = group->x + (size_t)start * group->rows + first * count;
        for (int row = 0; row < rows; row++) {
            const float *from = group->args->x + (size_t)(group->first_row + first + row) * depth + start;
            for (int k = 0; k < count; k++) to[k * rows + row] = start + k < depth ? from[k] : 0;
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

static void multiply_panel(void *context, int panel) {
    const Group *group = context;
    const MatmulArgs *a = group->args;
    const int half_bytes = HALF * stored_bytes(a->format), depth = padded(a->depth);
    Floats sums[GROUP_ROWS][4];
    memset(sums, 0, group->rows * sizeof sums[0]);
    /* The blocks share the fetching of the next chunk, so that memory works while they compute. */
    Pass pass = {.plane = group->plane, .ahead_step = CEIL_DIV(INPUT_STEP / 2 * half_bytes, group->blocks)};
    for (int start = 0; start < depth; start += CHUNK) {
        const char *weights = (const char *)a->weights + ((size_t)panel * depth + start) / 2 * half_bytes;
        pass.count = MIN(CHUNK, depth - start);
        for (int block = 0; block < group->blocks; block++) {
            const int first = group->block_starts[block], rows = group->block_starts[block + 1] - first;
            pass.x = group->x + (size_t)start * group->rows + first * pass.count;
            for (int half = 0; half < (rows <= WHOLE_PANEL_ROWS ? 1 : 2); half++) {
                pass.weights = weights + 2 * half * pass.plane;
                pass.ahead = pass.weights + (group->blocks == 1 ? PREFETCH_BYTES : pass.count / 2 * half_bytes) +
                             pass.count / 2 * half_bytes * block / group->blocks;
                pass.sums = &sums[first][2 * half];
                run_any_pass(&pass, a->format, rows);
            }
        }
    }
    for (int row = 0; row < group->rows; row++) finish_row(a, panel, group->first_row + row, sums[row]);
}

static int matmul(const MatmulArgs *a) {
    const int panels = CEIL_DIV(a->columns, a->gated ? PANEL / 2 : PANEL), groups = CEIL_DIV(a->rows, GROUP_ROWS);
    for (int index = 0; index < groups; index++) {
        Group group = {.args = a, .first_row = a->rows * index / groups};
        group.rows = a->rows * (index + 1) / groups - group.first_row;
        group.blocks = CEIL_DIV(group.rows, BLOCK_ROWS);
        group.plane = plane_bytes(panels, a->depth, stored_bytes(a->format));
        for (int block = 1; block <= group.blocks; block++) group.block_starts[block] = group.rows * block / group.blocks;
        const size_t inputs = (size_t)group.rows * padded(a->depth);
        if (!(group.x = scratch(inputs * sizeof(float)))) return -1;
        parallel_for(pack_inputs, &group, CEIL_DIV(a->depth, CHUNK), inputs);
        parallel_for(multiply_panel, &group, panels, inputs * a->columns);
    }
    return 0;
}
