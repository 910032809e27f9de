#include "kernels/matmul.h"
#include "check.h"

// int16's rounding turns on the last bit of a sum of squares, so it is held to the exact product, less tightly.
static Matrix rounded_to(const Precision *precision, Matrix m) {
    return precision == &FP32 || precision->scaled ? m : round_to_bf16(copy_of(m));
}

static double tolerance_of(const Precision *precision) { return precision->scaled ? 1e-3 : 1e-5; }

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
    memset(scratch, 0xff, sizeof scratch); // NaN, or in int16 a NaN for a scale
    matmul(&product, scratch);
    EXPECT_CLOSE(product.out, expected, tolerance_of(precision));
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
    for (variant = 0; variant < 8; variant++) check_product(precision, 2 * TILE_COLUMNS + 7, deep + 3, 35, variant);
    check_product(precision, 1, 2 * LINE_FLOATS, WIDE_BLOCK_WORDS / LINE_FLOATS, LEFT_TRANSPOSED);
    check_product(precision, TILE_ROWS + 1, deep, WIDE_BLOCK_WORDS / BLOCK_DEPTH, LEFT_TRANSPOSED);
    check_product(precision, TILE_ROWS + 2, 2 * deep - 1, WIDE_BLOCK_WORDS / BLOCK_DEPTH + 3, LEFT_TRANSPOSED | ADDS);
}

static void products_match_a_plain_loop_on_operands_rounded_to_their_precision(void) {
    check_products(&FP32);
    if (FASTEST_PRECISION != &FP32) check_products(FASTEST_PRECISION);
}

// Rows that would overflow an integer or its sum, that dwarf their neighbours, or that have no length at all.
enum { LEVEL, OPPOSED, LONE, OUTLYING, HUGE_ROW, TINY_ROW, ZEROS, WITH_NAN, WITH_INFINITY, EXTREMES };

static Matrix extreme_rows(size_t depth, bool is_transposed) {
    const Matrix m = operand(EXTREMES, depth, is_transposed);
    for (size_t k = 0; k < depth; k++) {
        AT(m, LEVEL, k) = 3.0f;
        AT(m, OPPOSED, k) = -3.0f;
        AT(m, LONE, k) = AT(m, ZEROS, k) = 0.0f;
        AT(m, HUGE_ROW, k) *= 1e15f;
        AT(m, TINY_ROW, k) *= 1e-15f;
    }
    AT(m, LONE, depth - 1) = 7.0f;
    AT(m, OUTLYING, depth - 1) = -3e4f;
    AT(m, WITH_NAN, depth / 2) = NAN;
    AT(m, WITH_INFINITY, depth / 2) = INFINITY;
    return m;
}

static void extreme_rows_and_columns_neither_overflow_nor_spoil_their_neighbours(void) {
    const Precision *precision = FASTEST_PRECISION;
    const size_t depths[] = {1, 33, 2 * BLOCK_DEPTH, 4 * BLOCK_DEPTH + 1};
    for (size_t i = 0; i < 4 * COUNT(depths); i++) {
        CASE("depth %zu, layout %zu", depths[i / 4], i % 4);
        const Matrix left = extreme_rows(depths[i / 4], i & 1), right = transposed(extreme_rows(depths[i / 4], i & 2));
        const Matrix out = nan_matrix(EXTREMES, EXTREMES);
        matmul(&(Product){precision, .out = out, .left = left, .right = right}, nan_floats(MATMUL_SCRATCH_WORDS));
        const Matrix expected = plain_product(rounded_to(precision, left), rounded_to(precision, right));
        const Matrix rows = plain_product(left, transposed(left)), columns = plain_product(transposed(right), right);
        EACH_ENTRY(out, r, c) {
            const double bound = tolerance_of(precision) * sqrt((double)AT(rows, r, r) * AT(columns, c, c));
            if (r >= WITH_NAN || c >= WITH_NAN) EXPECT(!isfinite(AT(out, r, c)));
            else EXPECT(fabs(AT(out, r, c) - AT(expected, r, c)) <= bound);
        }
        comparisons++;
        end_case();
    }
}

static void check_symmetric_product(const Precision *precision, size_t side, size_t depth, bool is_transposed) {
    CASE("%s, %zu x %zu, transposed %d", precision->name, side, depth, is_transposed);
    const Matrix x = operand(side, depth, is_transposed), out = nan_matrix(side, side);
    matmul(&(Product){precision, .out = out, .left = x, .right = transposed(x), .symmetric = true},
           nan_floats(MATMUL_SCRATCH_WORDS));
    EXPECT_CLOSE(out, plain_product(x, transposed(x)), tolerance_of(precision));
    EXPECT_CLOSE(out, transposed(out), 0.0);
    end_case();
}

static void check_symmetric_products(const Precision *precision) {
    for (size_t i = 0; i < COUNT(AWKWARD); i++) check_symmetric_product(precision, AWKWARD[i], 19, i % 2);
    check_symmetric_product(precision, BLOCK_WORDS / BLOCK_DEPTH + 5, 2 * BLOCK_DEPTH - 1, false);
}

static void symmetric_products_fill_both_halves(void) {
    check_symmetric_products(&FP32);
    if (FASTEST_PRECISION->scaled) check_symmetric_products(FASTEST_PRECISION);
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
