// Moves operands into the order in which the tile reads them. Each precision inlines these with its own way of
// loading words.
#pragma once
#include "matmul.h"

// VLEN words of a matrix whose columns' stride is 1, with zeros where the matrix ends.
// Along: from one row, starting at a word. Across: one word from each of VLEN columns. Only a scaled precision
// looks at `scale`.
typedef vec (*LoadAlong)(Matrix m, size_t row, size_t word, vec scale);
typedef vec (*LoadAcross)(Matrix m, size_t word, size_t column, vec scale);

// With `m`'s sizes constant, every check in a load folds away.
INLINE Matrix exactly(Matrix m, size_t row, size_t column, size_t rows, size_t columns) {
    return (Matrix){row_of(m, row) + column, rows, columns, m.row_stride, 1};
}

// Short pieces of many rows, which the CPU would not fetch ahead by itself.
INLINE void fetch_lines(Matrix m, size_t row, size_t column, size_t rows, size_t columns) {
    if (row + rows > m.rows) return;
    for (size_t c = 0; c < columns; c += LINE_FLOATS)
        UNROLLED for (size_t r = 0; r < rows; r++) __builtin_prefetch(row_of(m, row + r) + column + c);
}

// Where scaled panels of `depth` words keep the scale of a column. It must be there before they are packed.
INLINE float *scales_in(float *panels, size_t depth, size_t column) {
    return panels + (column / TILE_COLUMNS * (depth + 1) + depth) * TILE_COLUMNS + column % TILE_COLUMNS;
}

INLINE void pack_across(float *to, Matrix right, size_t per_word, bool scaled, LoadAcross load) {
    enum { BAND = 8 }; // rows at a time: long runs to write, from few enough rows for the CPU to fetch ahead
    const size_t depth = divide_up(right.rows, per_word);
    for (size_t top = 0; top < depth; top += BAND)
        for (size_t first = 0; first < right.columns; first += TILE_COLUMNS) {
            float *panel = to + first * (depth + scaled) + top * TILE_COLUMNS;
            vec scales[TILE_VECTORS];
            UNROLLED for (size_t v = 0; v < TILE_VECTORS; v++)
                scales[v] = scaled ? vload(scales_in(to, depth, first) + v * VLEN) : vzero();
            if ((top + BAND) * per_word <= right.rows && first + TILE_COLUMNS <= right.columns) {
                const Matrix whole = exactly(right, top * per_word, first, BAND * per_word, TILE_COLUMNS);
                fetch_lines(right, (top + BAND) * per_word, first, BAND * per_word, TILE_COLUMNS);
                UNROLLED for (size_t k = 0; k < BAND; k++)
                    UNROLLED for (size_t c = 0; c < TILE_COLUMNS; c += VLEN)
                        vstore(panel + k * TILE_COLUMNS + c, load(whole, k, c, scales[c / VLEN]));
                continue;
            }
            for (size_t k = top; k < smaller(top + BAND, depth); k++)
                for (size_t c = first; c < first + TILE_COLUMNS; c += VLEN, panel += VLEN)
                    vstore(panel, c < right.columns ? load(right, k, c, scales[(c - first) / VLEN]) : vzero());
        }
}

// VLEN x VLEN words of `m`, transposed. `scales` is NULL, or has one for each of the rows.
INLINE void load_square(vec square[VLEN], Matrix m, size_t top, size_t word, size_t per_word, const float *scales,
                        LoadAlong load) {
    if (top + VLEN <= m.rows && (word + VLEN) * per_word <= m.columns) {
        const Matrix whole = exactly(m, top, word * per_word, VLEN, VLEN * per_word);
        UNROLLED for (size_t r = 0; r < VLEN; r++) square[r] = load(whole, r, 0, vsplat(scales ? scales[r] : 0.0f));
    } else {
        UNROLLED for (size_t r = 0; r < VLEN; r++)
            square[r] = top + r < m.rows ? load(m, top + r, word, vsplat(scales ? scales[r] : 0.0f)) : vzero();
    }
    vtranspose(square);
}

INLINE void pack_along(float *to, Matrix stored, size_t per_word, bool scaled, LoadAlong load) {
    const size_t depth = divide_up(stored.columns, per_word);
    for (size_t c = 0; c < round_up(stored.rows, TILE_COLUMNS); c += VLEN) {
        float *lanes = to + c / TILE_COLUMNS * (depth + scaled) * TILE_COLUMNS + c % TILE_COLUMNS;
        for (size_t k = 0; k < depth; k += VLEN) {
            vec square[VLEN];
            if (k * per_word % LINE_FLOATS == 0) fetch_lines(stored, c + VLEN, k * per_word, VLEN, VLEN * per_word);
            load_square(square, stored, c, k, per_word, scaled ? scales_in(to, depth, c) : NULL, load);
            UNROLLED for (size_t i = 0; i < VLEN; i++)
                if (k + i < depth) vstore(lanes + (k + i) * TILE_COLUMNS, square[i]);
        }
    }
}

INLINE Panels pack_panels_with(float *to, Matrix right, size_t per_word, LoadAlong along, LoadAcross across) {
    if (right.column_stride == 1) pack_across(to, right, per_word, false, across);
    else pack_along(to, transposed(right), per_word, false, along);
    return (Panels){to, divide_up(right.rows, per_word) * TILE_COLUMNS};
}

// Gathers a strip of a transposed left operand, which would otherwise take a cache line for each step in depth.
// Writes up to VLEN words past the strip's end.
INLINE Matrix pack_transposed_strip(float *to, Matrix left, size_t per_word, LoadAcross load) {
    const Matrix stored = transposed(left);
    const size_t depth = divide_up(left.columns, per_word);
    size_t k = 0;
    if (left.rows == TILE_ROWS)
        for (; k < left.columns / per_word; k++)
            UNROLLED for (size_t r = 0; r < TILE_ROWS; r += VLEN) {
                const Matrix whole = exactly(stored, k * per_word, 0, per_word, TILE_ROWS);
                vstore(to + k * TILE_ROWS + r, load(whole, 0, r, vzero()));
            }
    for (; k < depth; k++)
        for (size_t r = 0; r < left.rows; r += VLEN) vstore(to + k * TILE_ROWS + r, load(stored, k, r, vzero()));
    return (Matrix){to, left.rows, depth, 1, TILE_ROWS};
}

INLINE vec load_numbers(Matrix m, size_t row, size_t column) {
    return vload_upto(row_of(m, row) + column, m.columns - column);
}

INLINE vec load_or_zeros(Matrix m, size_t row, size_t column) {
    return row < m.rows && column < m.columns ? load_numbers(m, row, column) : vzero();
}

// Both kinds of load, where a word is a number.
static inline vec load_fp32(Matrix m, size_t row, size_t column, UNUSED vec scale) {
    return load_numbers(m, row, column);
}
