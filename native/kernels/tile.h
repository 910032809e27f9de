// The loop that does nearly all of the arithmetic: a tile of the result, summed in registers.
// Each precision inlines it with its own multiply-add.
#pragma once
#include "matmul.h"

typedef vec (*MultiplyAdd)(vec a, vec b, vec sum);
typedef vec (*Unscale)(vec sum, vec of_row, vec of_columns); // NULL unless the precision is scaled

// Unrolling hides the loop's own instructions. A larger tile does not need it, and has no registers to spare for it.
enum { STEPS_PER_LOOP = TILE_ROWS * TILE_VECTORS > 16 ? 1 : 4 };

// TILE_COLUMNS columns of TILE_ROWS, 4, 2 or 1 rows.
typedef struct {
    Matrix left;
    const float *panel, *addend;
    float *out;
    size_t addend_stride, out_stride;
} Tile;

// `rows` is a constant wherever this is inlined. Even so, clang needs bounds that it can see at once to keep the
// sums out of memory.
#define EACH_ROW(r) UNROLLED for (size_t r = 0; r < TILE_ROWS; r++) if (r < rows)
#define EACH_VECTOR(v) UNROLLED for (size_t v = 0; v < TILE_VECTORS; v++)

INLINE void multiply_rows(const Tile *tile, size_t rows, size_t row_stride, size_t column_stride,
                          MultiplyAdd multiply_add, Unscale unscale) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW(r) EACH_VECTOR(v) sums[r][v] = vzero();
    const Matrix left = tile->left;
    const float *column = left.data, *panel = tile->panel, *const end = panel + left.columns * TILE_COLUMNS;
#pragma GCC unroll STEPS_PER_LOOP
    for (; panel != end; panel += TILE_COLUMNS, column += column_stride) {
        vec right[TILE_VECTORS];
        EACH_VECTOR(v) right[v] = vload(panel + v * VLEN);
        EACH_ROW(r) {
            const vec factor = vsplat(column[r * row_stride]);
            EACH_VECTOR(v) sums[r][v] = multiply_add(factor, right[v], sums[r][v]);
        }
    }
    if (unscale) {
        EACH_ROW(r) EACH_VECTOR(v)
            sums[r][v] = unscale(sums[r][v], vsplat(column[r * row_stride]), vload(panel + v * VLEN));
    }
    if (tile->addend) {
        EACH_ROW(r) EACH_VECTOR(v) sums[r][v] += vload(tile->addend + r * tile->addend_stride + v * VLEN);
    }
    float *const out = tile->out;
    const size_t out_stride = tile->out_stride;
    EACH_ROW(r) EACH_VECTOR(v) vstore(out + r * out_stride + v * VLEN, sums[r][v]);
}

INLINE void multiply_few_rows(const Tile *tile, MultiplyAdd multiply_add, Unscale unscale) {
    const size_t rows = tile->left.rows, down = tile->left.row_stride, along = tile->left.column_stride;
    if (rows == 4) multiply_rows(tile, 4, down, along, multiply_add, unscale);
    else if (rows == 2) multiply_rows(tile, 2, down, along, multiply_add, unscale);
    else multiply_rows(tile, 1, down, along, multiply_add, unscale);
}

// For a function of its own that is never inlined: the loop needs the general registers too.
// The usual layouts of `left` get loops of their own, where constant strides save instructions.
INLINE void multiply_tile_with(const Tile *tile, MultiplyAdd multiply_add) {
    const size_t rows = tile->left.rows, down = tile->left.row_stride, along = tile->left.column_stride;
    if (rows == TILE_ROWS && along == 1) multiply_rows(tile, TILE_ROWS, down, 1, multiply_add, NULL);
    else if (rows == TILE_ROWS && along == TILE_ROWS) multiply_rows(tile, TILE_ROWS, 1, TILE_ROWS, multiply_add, NULL);
    else if (rows == TILE_ROWS) multiply_rows(tile, TILE_ROWS, 1, along, multiply_add, NULL);
    else multiply_few_rows(tile, multiply_add, NULL);
}

// The last tile of a strip may have fewer columns, so it is computed aside.
static void multiply_narrow_tile(Tile tile, size_t columns, void (*multiply_tile)(const Tile *)) {
    float whole[TILE_ROWS][TILE_COLUMNS];
    multiply_tile(&(Tile){.left = tile.left, .panel = tile.panel, .out = whole[0], .out_stride = TILE_COLUMNS});
    for (size_t r = 0; r < tile.left.rows; r++)
        for (size_t c = 0; c < columns; c += VLEN) {
            vec sum = vload(whole[r] + c);
            if (tile.addend) sum += vload_upto(tile.addend + r * tile.addend_stride + c, columns - c);
            vstore_upto(tile.out + r * tile.out_stride + c, sum, columns - c);
        }
}

INLINE void multiply_strip_with(const Strip *strip, void (*multiply_tile)(const Tile *)) {
    const float *upcoming = strip->upcoming;
    for (size_t top = 0, rows; top < strip->out.rows; top += rows) {
        const size_t left = strip->out.rows - top;
        rows = left >= TILE_ROWS ? TILE_ROWS : left >= 4 ? 4 : left >= 2 ? 2 : 1;
        Tile tile = {.left = rows_of(strip->left, top, rows),
                     .addend_stride = strip->addend_stride,
                     .out_stride = strip->out.row_stride};
        for (size_t first = 0; first < strip->out.columns; first += TILE_COLUMNS) {
            tile.panel = strip->right.data + first / TILE_COLUMNS * strip->right.stride;
            tile.out = row_of(strip->out, top) + first;
            if (strip->addend) tile.addend = strip->addend + top * strip->addend_stride + first;
            if (rows == TILE_ROWS)
                for (size_t line = 0; line < strip->upcoming_lines_per_tile; line++, upcoming += LINE_FLOATS)
                    __builtin_prefetch(upcoming, 0, 2);
            EACH_ROW(r) for (size_t c = 0; c < TILE_COLUMNS; c += LINE_FLOATS)
                __builtin_prefetch(tile.out + r * tile.out_stride + c, 1);
            if (strip->out.columns - first >= TILE_COLUMNS) multiply_tile(&tile);
            else multiply_narrow_tile(tile, strip->out.columns - first, multiply_tile);
        }
    }
}

// Chains of multiply-adds with no memory to wait for: the benchmarks' yardstick. Returns the words multiplied.
INLINE double peak_loop_with(int64_t repeats, vec (*link)(vec sum, vec factor)) {
    enum { CHAINS = REGISTERS * 3 / 4 };
    volatile float opaque = 0.5f; // keeps the compiler from working out the result, or dropping it
    vec sums[CHAINS];
    UNROLLED for (size_t i = 0; i < CHAINS; i++) sums[i] = vsplat(opaque);
    const vec factor = vsplat(opaque);
    for (int64_t repeat = 0; repeat < repeats; repeat++)
        UNROLLED for (size_t i = 0; i < CHAINS; i++) sums[i] = link(sums[i], factor);
    UNROLLED for (size_t i = 0; i < CHAINS; i++) opaque = vsum(sums[i]);
    return (double)repeats * CHAINS * VLEN;
}
