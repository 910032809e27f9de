#include "kernels/matmul.h"
#include "check.h"

static Matrix rounded_to(const Precision *precision, Matrix m) {
    const Matrix copy = copy_of(m);
    if (precision == &FP32) return copy;
    EACH_ENTRY(copy, r, c) {
        int exponent;
        const double fraction = frexp(AT(copy, r, c), &exponent);
        AT(copy, r, c) = (float)ldexp(rint(fraction * 256), exponent - 8); // bf16 has 8 significant bits
    }
    return copy;
}

enum { LEFT_TRANSPOSED = 1, RIGHT_TRANSPOSED = 2, PACKED = 4, ADDS = 8, IN_PLACE = 16, VARIANTS = 32 };

static Matrix operand(size_t rows, size_t columns, bool is_transposed) {
    return is_transposed ? transposed(random_matrix(columns, rows)) : random_matrix(rows, columns);
}

static void check_product(const Precision *precision, size_t rows, size_t depth, size_t columns, unsigned variant) {
    CASE("%s, %zu x %zu x %zu, variant %u", precision->name, rows, depth, columns, variant);
    Product product = {precision, .out = nan_matrix(rows, columns)};
    product.left = operand(rows, depth, variant & LEFT_TRANSPOSED);
    product.right = operand(depth, columns, variant & RIGHT_TRANSPOSED);
    const Matrix expected = plain_product(rounded_to(precision, product.left), rounded_to(precision, product.right));
    if (variant & ADDS) {
        const Matrix apart = nan_matrix_with_stride(rows, columns, columns + 1);
        product.addend = randomized(variant & IN_PLACE ? product.out : apart, 1.0f);
        EACH_ENTRY(expected, r, c) AT(expected, r, c) += AT(product.addend, r, c);
    }
    if (variant & PACKED) {
        float *packed = nan_floats(packed_words(precision, depth, columns));
        pack_right(precision, packed, product.right);
        product.packed = packed;
    }
    static float scratch[MATMUL_SCRATCH_WORDS];
    memset(scratch, 0xff, sizeof scratch); // NaN at either precision
    matmul(&product, scratch);
    EXPECT_CLOSE(product.out, expected, 1e-5);
    end_case();
}

static void check_products(const Precision *precision) {
    unsigned variant = 0;
    for (size_t r = 0; r < COUNT(AWKWARD) - 3; r++)
        for (size_t k = 0; k < COUNT(AWKWARD); k++)
            for (size_t c = 0; c < COUNT(AWKWARD); c++)
                check_product(precision, AWKWARD[r], AWKWARD[k], AWKWARD[c], variant++ % VARIANTS);
    const size_t deep = BLOCK_DEPTH * precision->numbers_per_word, wide = BLOCK_WORDS / BLOCK_DEPTH;
    for (variant = 0; variant < 8; variant++) {
        check_product(precision, TILE_ROWS + 1, deep, wide + 1, variant);
        check_product(precision, TILE_ROWS + 3, 2 * deep - 1, wide + 3, variant | ADDS);
        check_product(precision, 2 * TILE_ROWS, 2 * deep + 1, 19, variant | ADDS | IN_PLACE);
    }
    check_product(precision, TILE_ROWS + 1, deep, WIDE_BLOCK_WORDS / BLOCK_DEPTH, LEFT_TRANSPOSED);
    check_product(precision, TILE_ROWS + 2, 2 * deep - 1, WIDE_BLOCK_WORDS / BLOCK_DEPTH + 3, LEFT_TRANSPOSED | ADDS);
}

static void products_match_a_plain_loop_on_operands_rounded_to_their_precision(void) {
    check_products(&FP32);
    if (FASTEST_PRECISION != &FP32) check_products(FASTEST_PRECISION);
}

static void check_symmetric_product(size_t side, size_t depth, bool is_transposed) {
    CASE("%zu x %zu, transposed %d", side, depth, is_transposed);
    const Matrix x = operand(side, depth, is_transposed), out = nan_matrix(side, side);
    matmul(&(Product){&FP32, .out = out, .left = x, .right = transposed(x), .symmetric = true},
           nan_floats(MATMUL_SCRATCH_WORDS));
    EXPECT_CLOSE(out, plain_product(x, transposed(x)), 1e-5);
    EXPECT_CLOSE(out, transposed(out), 0.0);
    end_case();
}

static void symmetric_products_fill_both_halves(void) {
    for (size_t i = 0; i < COUNT(AWKWARD); i++) check_symmetric_product(AWKWARD[i], 19, i % 2);
    check_symmetric_product(BLOCK_WORDS / BLOCK_DEPTH + 5, 2 * BLOCK_DEPTH - 1, false);
}

static void products_with_a_vector_match_a_plain_loop(void) {
    for (size_t r = 0; r < COUNT(AWKWARD); r++)
        for (size_t c = 0; c < COUNT(AWKWARD); c++) {
            const size_t rows = AWKWARD[r], columns = AWKWARD[c];
            CASE("%zu x %zu", rows, columns);
            const Matrix m = random_matrix(rows, columns), x = random_matrix(1, columns);
            const Matrix out = nan_matrix(1, rows), back = nan_matrix(1, columns);
            const Matrix expected = plain_product(x, transposed(m));
            matrix_times_vector(out.data, NULL, m, x.data);
            EXPECT_CLOSE(out, expected, 1e-5);
            matrix_times_vector(out.data, out.data, m, x.data);
            EACH_ENTRY(expected, row, i) AT(expected, row, i) *= 2;
            EXPECT_CLOSE(out, expected, 1e-5);
            vector_times_matrix(back.data, out.data, m);
            EXPECT_CLOSE(back, plain_product(out, m), 1e-5);
            end_case();
        }
}
