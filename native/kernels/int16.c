// Products whose operands are rounded to int16 as they are packed, for kernel sets that define HAS_INT16.
//
// Within a block, each row of the left operand and each column of the right is first scaled to the same Euclidean
// length. No number is larger than that length and no sum larger than its square, so nothing can overflow. The factor
// that undoes the scaling is packed as one more word. It is not finite if any of the numbers was not.
#include <float.h>

#include "pack.h"
#include "tile.h"

#ifdef HAS_INT16
static const float SCALED_LENGTH = 32760.0f; // a little under 2^15, since the sum of squares is rounded

INLINE vec scales_for(vec squares) {
    const float too_small_to_count = 2 * BLOCK_DEPTH * FLT_MIN; // the most that squares flushed to zero add up to
    return vsplat(SCALED_LENGTH) / vsqrt(squares + vsplat(too_small_to_count));
}

// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
INLINE vec scaled_and_rounded(vec numbers, vec scale) { return vfma(numbers, scale, vsplat(0x1.8p23f)); }

static inline vec load_integers_along(Matrix m, size_t row, size_t word, vec scale) {
    return vpair_neighbours(scaled_and_rounded(load_numbers(m, row, 2 * word), scale),
                            scaled_and_rounded(load_or_zeros(m, row, 2 * word + VLEN), scale));
}

static inline vec load_integers_across(Matrix m, size_t word, size_t column, vec scale) {
    return vpair_lanes(scaled_and_rounded(load_numbers(m, 2 * word, column), scale),
                       scaled_and_rounded(load_or_zeros(m, 2 * word + 1, column), scale));
}

INLINE vec add_square(vec sum, vec numbers) { return vfma(numbers, numbers, sum); }

// The sums of squares of VLEN rows from `top`.
static vec squares_of_rows(Matrix m, size_t top) {
    vec sums[VLEN];
    UNROLLED for (size_t r = 0; r < VLEN; r++) sums[r] = vzero();
    size_t c = 0;
    if (top + VLEN <= m.rows)
        for (; c + VLEN <= m.columns; c += VLEN)
            UNROLLED for (size_t r = 0; r < VLEN; r++) sums[r] = add_square(sums[r], vload(row_of(m, top + r) + c));
    for (; c < m.columns; c += VLEN)
        UNROLLED for (size_t r = 0; r < VLEN; r++) sums[r] = add_square(sums[r], load_or_zeros(m, top + r, c));
    vtranspose(sums);
    UNROLLED for (size_t r = 1; r < VLEN; r++) sums[0] += sums[r];
    return sums[0];
}

// The sums of squares of VLEN columns from `first`, in VLEN rows from `top`.
INLINE vec squares_of_columns(Matrix m, size_t top, size_t first) {
    vec sum = vzero();
    if (top + VLEN <= m.rows && first + VLEN <= m.columns) {
        fetch_lines(m, top + VLEN, first, VLEN, VLEN);
        UNROLLED for (size_t r = 0; r < VLEN; r++) sum = add_square(sum, vload(row_of(m, top + r) + first));
    } else {
        for (size_t r = 0; r < VLEN; r++) sum = add_square(sum, load_or_zeros(m, top + r, first));
    }
    return sum;
}

// The panels' last words hold a column's sum of squares, then its scale, and in the end the inverse of that.
static Panels pack_panels_int16(float *to, Matrix right) {
    const size_t depth = divide_up(right.rows, 2), columns = round_up(right.columns, TILE_COLUMNS);
    if (right.column_stride == 1) {
        for (size_t top = 0; top < right.rows; top += VLEN)
            for (size_t c = 0; c < columns; c += VLEN) {
                float *last = scales_in(to, depth, c);
                const vec squares = squares_of_columns(right, top, c) + (top ? vload(last) : vzero());
                vstore(last, top + VLEN < right.rows ? squares : scales_for(squares));
            }
        pack_across(to, right, 2, true, load_integers_across);
    } else {
        // A panel at a time, so that packing finds in the cache what measuring has read.
        for (size_t first = 0; first < columns; first += TILE_COLUMNS) {
            const Matrix stored = transposed(columns_of(right, first, smaller(TILE_COLUMNS, right.columns - first)));
            float *panel = to + first * (depth + 1);
            for (size_t c = 0; c < TILE_COLUMNS; c += VLEN)
                vstore(scales_in(panel, depth, c), scales_for(squares_of_rows(stored, c)));
            pack_along(panel, stored, 2, true, load_integers_along);
        }
    }
    for (size_t c = 0; c < columns; c += VLEN)
        vstore(scales_in(to, depth, c), vsplat(1.0f) / vload(scales_in(to, depth, c)));
    return (Panels){to, (depth + 1) * TILE_COLUMNS};
}

// A strip has TILE_COLUMNS rows, so that a transposed one is simply a panel.
static Matrix pack_strip_int16(float *to, Matrix left) {
    const size_t depth = divide_up(left.columns, 2);
    if (left.column_stride != 1) {
        pack_panels_int16(to, transposed(left));
        return (Matrix){to, left.rows, depth, 1, TILE_COLUMNS};
    }
    const Matrix words = {to, left.rows, depth, STRIP_STRIDE, 1};
    for (size_t top = 0; top < left.rows; top += VLEN) {
        const vec scales = scales_for(squares_of_rows(left, top)), inverses = vsplat(1.0f) / scales;
        for (size_t r = top; r < smaller(top + VLEN, left.rows); r++) {
            const vec scale = vsplat(scales[r - top]);
            for (size_t k = 0; k < depth; k += VLEN)
                vstore(row_of(words, r) + k, load_integers_along(left, r, k, scale));
            row_of(words, r)[depth] = inverses[r - top];
        }
    }
    return words;
}

static inline vec multiply_add_pairs(vec a, vec b, vec sum) { return vfma_pairs(a, b, sum); }
static inline vec unscaled(vec sum, vec of_row, vec of_columns) { return vfrom_integers(sum) * of_row * of_columns; }

NEVER_INLINE void multiply_tile_int16(const Tile *tile) {
    const Matrix left = tile->left;
    if (left.rows < TILE_ROWS) multiply_few_rows(tile, multiply_add_pairs, unscaled);
    else if (left.column_stride == 1) multiply_rows(tile, TILE_ROWS, STRIP_STRIDE, 1, multiply_add_pairs, unscaled);
    else multiply_rows(tile, TILE_ROWS, 1, TILE_COLUMNS, multiply_add_pairs, unscaled);
}

static void multiply_strip_int16(const Strip *strip) { multiply_strip_with(strip, multiply_tile_int16); }

static inline vec link_pairs(vec sum, vec factor) { return vfma_pairs(factor, factor, sum); }
static double peak_loop_int16(int64_t repeats) { return 4 * peak_loop_with(repeats, link_pairs); }

const Precision INT16 = {.name = "int16",
                         .numbers_per_word = 2,
                         .scaled = true,
                         .strip_rows = TILE_COLUMNS,
                         .pack_panels = pack_panels_int16,
                         .pack_strip = pack_strip_int16,
                         .multiply_strip = multiply_strip_int16,
                         .peak_loop = peak_loop_int16};
#endif
