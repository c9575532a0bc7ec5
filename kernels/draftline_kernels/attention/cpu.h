/* Attention over a paged cache, for a ragged batch with grouped queries.
 *
 * Queries that share a KV head go through the cache in tiles, so a sequence's draft rows cost little more
 * than its first. A query's sums run in the order of positions, whatever else is in its tile. */
#pragma once

enum {
    TILE = 4,
    BLOCK_VECTORS = BLOCK_TOKENS / WIDTH,
    VALUE_SUMS = WIDTH == 8 ? 8 : 16, /* as many as the registers hold */
};

typedef struct {
    const AttentionArgs *args;
    int failed;
} AttentionJob;

typedef struct {
    const float *queries[TILE];
    float *outs[TILE], *scores[TILE]; /* scores are indexed by position */
    int starts[TILE], ends[TILE];     /* each query sees start <= position < end; both ascend */
    float scales[TILE];
    const int32_t *blocks;
    const float *keys, *values; /* of this KV head, in block 0 */
    size_t block_floats;
    int dim;
} Tile;

INLINE void score_tile(const Tile *t, const int size) {
    const int last = (t->ends[size - 1] - 1) / BLOCK_TOKENS;
    const float scale = 1.0f / sqrtf(t->dim);
    for (int block = t->starts[0] / BLOCK_TOKENS; block <= last; block++) {
        const float *keys = t->keys + t->blocks[block] * t->block_floats;
        /* Blocks lie anywhere, so the hardware can't guess the next one. */
        const float *next = t->keys + t->blocks[MIN(block + 1, last)] * t->block_floats;
        Floats sums[TILE][BLOCK_VECTORS] = {0};
        for (int i = 0; i < t->dim; i++) {
            __builtin_prefetch(next + i * BLOCK_TOKENS);
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                Floats key = load(keys + i * BLOCK_TOKENS + v * WIDTH);
                UNROLL for (int q = 0; q < size; q++) sums[q][v] = fused(key, splat(t->queries[q][i]), sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < size; q++) UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            store(t->scores[q] + block * BLOCK_TOKENS + v * WIDTH, sums[q][v] * scale);
    }
}

/* Replaces scores by their exponentials, and returns the factor that makes those sum to one. */
static float soften(float *scores, int start, int end) {
    Floats most = splat(-INFINITY), total = splat(0);
    for (int at = start / WIDTH * WIDTH; at < end; at += WIDTH) {
        Ints positions = lanes() + at;
        Floats seen = where((positions >= start) & (positions < end), load(scores + at), splat(-INFINITY));
        store(scores + at, seen);
        most = where(seen > most, seen, most);
    }
    const float top = max_lanes(most);
    for (int at = start / WIDTH * WIDTH; at < end; at += WIDTH) {
        Floats weights = vector_exp(load(scores + at) - top);
        store(scores + at, weights);
        total += weights;
    }
    return 1.0f / sum_lanes(total);
}

INLINE void mix_values(const Tile *t, int column, const int size, const int vectors) {
    Floats sums[TILE][VALUE_SUMS] = {0};
    const int end = t->ends[size - 1], last = (end - 1) / BLOCK_TOKENS;
    for (int at = t->starts[0]; at < end; at++) {
        const int block = at / BLOCK_TOKENS, within = at % BLOCK_TOKENS * t->dim + column;
        const float *value = t->values + t->blocks[block] * t->block_floats + within;
        const float *next = t->values + t->blocks[MIN(block + 1, last)] * t->block_floats + within;
        UNROLL for (int i = 0; i < vectors * WIDTH; i += 16) __builtin_prefetch(next + i);
        /* Unseen positions are skipped and not weighed by zero: a rejected draft's value may be NaN. */
        const int seen_by_all = at >= t->starts[size - 1] && at < t->ends[0];
        UNROLL for (int q = 0; q < size; q++) {
            if (!seen_by_all && (at < t->starts[q] || at >= t->ends[q])) continue;
            Floats weight = splat(t->scores[q][at]);
            UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = fused(load(value + v * WIDTH), weight, sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < size; q++) UNROLL for (int v = 0; v < vectors; v++)
        store(t->outs[q] + column + v * WIDTH, sums[q][v] * t->scales[q]);
}

/* `size` is 1 or TILE. A lone query is plain decoding, which has the registers to read a value in one go. */
INLINE void attend_tile(Tile *t, int count, const int size) {
    score_tile(t, size);
    for (int q = 0; q < size; q++)
        t->scales[q] = q < count ? soften(t->scores[q], t->starts[q], t->ends[q]) : t->scales[count - 1];
    const int vectors = MIN(VALUE_SUMS / size, 64 / WIDTH);
    int column = 0;
    for (; column + vectors * WIDTH <= t->dim; column += vectors * WIDTH) mix_values(t, column, size, vectors);
    for (; column < t->dim; column += WIDTH) mix_values(t, column, size, 1);
}

/* One task per KV head and row, of which every TILE-th row of a sequence does the work. */
static void attend_rows(void *context, int task) {
    AttentionJob *job = context;
    const AttentionArgs *a = job->args;
    const PagedArgs *p = &a->paged;
    const int kv_head = task / p->rows, first_row = task % p->rows, sequence = p->sequences[first_row];
    if ((first_row - p->row_starts[sequence]) % TILE) return;

    const size_t max_positions = (size_t)p->max_blocks * BLOCK_TOKENS, head_floats = BLOCK_TOKENS * p->head_dim;
    float *scores = scratch(TILE * max_positions * sizeof(float));
    if (!scores) {
        job->failed = 1;
        return;
    }
    Tile tile = {
        .blocks = p->block_table + (size_t)sequence * p->max_blocks,
        .keys = p->keys + kv_head * head_floats,
        .values = p->values + kv_head * head_floats,
        .block_floats = p->kv_heads * head_floats,
        .dim = p->head_dim,
    };
    const int group = p->heads / p->kv_heads, queries = MIN(TILE, p->row_starts[sequence + 1] - first_row) * group;
    for (int first = 0; first < queries; first += TILE) {
        const int count = MIN(TILE, queries - first);
        for (int q = 0; q < TILE; q++) { /* a part-full tile repeats its last query */
            const int real = MIN(q, count - 1), head = kv_head * group + (first + real) % group;
            const size_t row = first_row + (first + real) / group;
            tile.queries[q] = p->qkv + (row * (p->heads + 2 * p->kv_heads) + head) * p->head_dim;
            tile.outs[q] = a->out + (row * p->heads + head) * p->head_dim;
            tile.scores[q] = scores + real * max_positions;
            tile.ends[q] = p->positions[a->sees_ahead ? (size_t)p->row_starts[sequence + 1] - 1 : row] + 1;
            const int window_end = a->is_anchored ? p->positions[p->row_starts[sequence]] : p->positions[row] + 1;
            tile.starts[q] = a->window ? MAX(0, window_end - a->window) : 0;
        }
        if (count == 1) attend_tile(&tile, 1, 1);
        else attend_tile(&tile, count, TILE);
    }
}

static int attention(const AttentionArgs *a) {
    const PagedArgs *p = &a->paged;
    AttentionJob job = {a, 0};
    const size_t work = (size_t)p->rows * p->heads * p->head_dim * p->max_blocks * BLOCK_TOKENS;
    parallel_for(attend_rows, &job, p->kv_heads * p->rows, work);
    return -job.failed;
}
