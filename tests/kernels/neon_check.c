/* Compares the NEON variant with the portable one of the same width, which the other tests hold to torch. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { ROWS = 32, DEPTH = 200, COLUMNS = 48, DIM = 16, SIZE = 1 << 16 };

extern const Variant variant_neon, variant_portable4;

static float x[SIZE], wide[SIZE], outs[2][4 * SIZE];
static uint16_t narrow[SIZE];

static int run(const Variant *variant, float *out) {
    float *at = out;
    for (int format = BFLOAT16; format <= INT8; format++)
        for (int rows = 1; rows <= ROWS; rows++, at += ROWS * COLUMNS) {
            const void *weights = format == FLOAT32 ? (void *)wide : (void *)narrow;
            const int gated = rows % 2 && format != INT8;
            variant->matmul(&(MatmulArgs){x, weights, NULL, wide, wide, at, rows, DEPTH, COLUMNS, format, gated});
        }
    variant->norm(&(NormArgs){x, wide, at, ROWS, DEPTH, 1e-5f});
    at += ROWS * DEPTH;

    float qkv[ROWS * 4 * DIM], keys[2 * BLOCK_TOKENS * DIM] = {0}, values[2 * BLOCK_TOKENS * DIM] = {0};
    int32_t positions[ROWS], sequences[ROWS] = {0}, row_starts[] = {0, ROWS}, blocks[] = {1, 0};
    for (int i = 0; i < ROWS * 4 * DIM; i++) qkv[i] = x[i];
    for (int row = 0; row < ROWS; row++) positions[row] = row;
    PagedArgs paged = {qkv, keys, values, positions, sequences, row_starts, blocks, ROWS, 2, 2, 1, DIM};
    variant->rotary(&(RotaryArgs){paged, wide, wide + 999, wide, wide, 1e-5f});
    variant->attention(&(AttentionArgs){paged, at, 0});
    at += ROWS * 2 * DIM;

    int64_t noise_keys[ROWS * 3], picks[ROWS];
    for (int i = 0; i < ROWS * 3; i++) noise_keys[i] = i % 2 * i;
    variant->pick(&(PickArgs){x, noise_keys, picks, at, ROWS, 1001});
    at += ROWS;
    for (int row = 0; row < ROWS; row++) *at++ = picks[row];
    return at - out;
}

int main(void) {
    for (int i = 0; i < SIZE; i++) {
        x[i] = drand48() - 0.5;
        wide[i] = drand48() - 0.5;
        narrow[i] = 0x3c00 | (lrand48() & 0x83ff); /* a modest number in every format */
    }
    int count = run(&variant_neon, outs[0]), different = 0;
    run(&variant_portable4, outs[1]);
    for (int i = 0; i < count; i++) different += !(fabsf(outs[0][i] - outs[1][i]) <= 1e-3f + 1e-5f * fabsf(outs[1][i]));
    printf("%d of %d differ\n", different, count);
    return different > 0;
}
