// Products whose operands are rounded to bf16 as they are packed, for kernel sets that define HAS_BF16.
#include "pack.h"
#include "tile.h"

#ifdef HAS_BF16
static inline vec load_pairs_along(Matrix m, size_t row, size_t word, UNUSED vec scale) {
    return vpair_neighbours(load_numbers(m, row, 2 * word), load_or_zeros(m, row, 2 * word + VLEN));
}

static inline vec load_pairs_across(Matrix m, size_t word, size_t column, UNUSED vec scale) {
    return vpair_lanes(load_numbers(m, 2 * word, column), load_or_zeros(m, 2 * word + 1, column));
}

static Panels pack_panels_bf16(float *to, Matrix right) {
    return pack_panels_with(to, right, 2, load_pairs_along, load_pairs_across);
}

static Matrix pack_strip_bf16(float *to, Matrix left) {
    if (left.column_stride != 1) return pack_transposed_strip(to, left, 2, load_pairs_across);
    const Matrix words = {to, left.rows, divide_up(left.columns, 2), BLOCK_DEPTH, 1};
    for (size_t r = 0; r < left.rows; r++)
        for (size_t k = 0; k < words.columns; k += VLEN)
            vstore(row_of(words, r) + k, load_pairs_along(left, r, k, vzero()));
    return words;
}

static inline vec multiply_add_pairs(vec a, vec b, vec sum) { return vfma_pairs(a, b, sum); }
NEVER_INLINE void multiply_tile_bf16(const Tile *tile) { multiply_tile_with(tile, multiply_add_pairs); }
static void multiply_strip_bf16(const Strip *strip) { multiply_strip_with(strip, multiply_tile_bf16); }

static inline vec link_pairs(vec sum, vec factor) { return vfma_pairs(factor, factor, sum); }
static double peak_loop_bf16(int64_t repeats) { return 4 * peak_loop_with(repeats, link_pairs); }

const Precision BF16 = {.name = "bf16",
                        .numbers_per_word = 2,
                        .strip_rows = TILE_ROWS,
                        .pack_panels = pack_panels_bf16,
                        .pack_strip = pack_strip_bf16,
                        .multiply_strip = multiply_strip_bf16,
                        .peak_loop = peak_loop_bf16};
#endif
