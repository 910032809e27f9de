// Matrix products: the register tile (tile.h), its operands at each precision (fp32.c, bf16.c, int16.c), cache
// blocking (matmul.c), and products with a single vector (matvec.c).
//
// The tile reads 32-bit words. A word is one fp32 number, or two 16-bit numbers that are neighbours in depth.
#pragma once
#include <stdbool.h>

#include "../matrix.h"

enum {
    TILE_COLUMNS = TILE_VECTORS * VLEN,
    BLOCK_DEPTH = 256, // in words: a strip of the left operand stays in the first-level cache
    BLOCK_WORDS = BLOCK_KILOBYTES * 256,
    // Each block has a transposed left operand gathered anew, so such a product gains from fewer and wider blocks.
    WIDE_BLOCK_WORDS = (BLOCK_KILOBYTES > 384 ? BLOCK_KILOBYTES : 384) * 256,
    STRIP_STRIDE = BLOCK_DEPTH + LINE_FLOATS, // room for a row's scale
    PANELS_SCRATCH_WORDS = WIDE_BLOCK_WORDS + WIDE_BLOCK_WORDS / LINE_FLOATS, // and for those of the shallowest block
    MATMUL_SCRATCH_WORDS = PANELS_SCRATCH_WORDS + STRIP_STRIDE * TILE_COLUMNS,
};

// A right operand as the tile reads it: panels of TILE_COLUMNS columns, each (depth, TILE_COLUMNS), the last
// filled up with zeros.
typedef struct {
    const float *data;
    size_t stride; // from one panel to the next
} Panels;

INLINE size_t panel_words(size_t depth, size_t columns) { return depth * round_up(columns, TILE_COLUMNS); }
INLINE Panels panels_from_row(Panels panels, size_t row) {
    return (Panels){panels.data + row * TILE_COLUMNS, panels.stride};
}

// A few rows of a product: out = addend + left * right.
typedef struct {
    Matrix out;
    Matrix left; // in words; may be transposed
    Panels right;
    const float *addend; // NULL for none; may be `out` itself
    size_t addend_stride;
    const float *upcoming; // memory to bring into the cache meanwhile
    size_t upcoming_lines_per_tile;
} Strip;

// What a product rounds its operands to. Results are always fp32.
typedef struct {
    const char *name;
    size_t numbers_per_word;
    bool scaled;       // in each block, one more word after a packed row or column holds its scale
    size_t strip_rows; // at most TILE_COLUMNS
    Panels (*pack_panels)(float *to, Matrix right);
    Matrix (*pack_strip)(float *to, Matrix left); // may return `left` itself
    void (*multiply_strip)(const Strip *strip);
    double (*peak_loop)(int64_t repeats); // returns the number of floating-point operations
} Precision;

extern const Precision FP32;
#ifdef HAS_BF16
extern const Precision BF16;
#define FASTEST_PRECISION (&BF16)
#elif defined(HAS_INT16)
extern const Precision INT16;
#define FASTEST_PRECISION (&INT16)
#else
#define FASTEST_PRECISION (&FP32)
#endif

Panels pack_panels_fp32(float *to, Matrix right); // `right` may be transposed
void multiply_strip_fp32(const Strip *strip);

// out = addend + left * right
typedef struct {
    const Precision *precision;
    Matrix out;
    Matrix left, right;  // either may be transposed
    Matrix addend;       // leave out for none; may be `out` itself
    const float *packed; // `right` from pack_right, or NULL to pack it block by block
    bool symmetric;      // the result is known to be, so half of it is computed and the rest mirrored
} Product;

size_t packed_words(const Precision *precision, size_t depth, size_t columns);
void pack_right(const Precision *precision, float *to, Matrix right);
void matmul(const Product *product, float *scratch); // (MATMUL_SCRATCH_WORDS)
// The same, and quicker for a row or two. `right` must be transposed, and `left` not.
void matmul_or_matvec(const Product *product, float *scratch);

// out = addend + m * x. `addend` may be NULL or `out` itself.
void matrix_times_vector(float *out, const float *addend, Matrix m, const float *x);
// out = x * m
void vector_times_matrix(float *out, const float *x, Matrix m);
