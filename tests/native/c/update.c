#include "kernels/update.h"
#include "check.h"
#include "kernels/matmul.h"

static void the_sum_of_squares_matches_a_plain_loop(void) {
    const size_t counts[] = {1, 7, 65, 4095, 4097, 100003};
    for (size_t i = 0; i < COUNT(counts); i++) {
        CASE("%zu", counts[i]);
        const Matrix x = random_matrix(1, counts[i]);
        float sum = (float)sum_of_squares(x.data, x.columns);
        EXPECT_CLOSE(dense(&sum, 1, 1), plain_product(x, transposed(x)), 1e-6);
        end_case();
    }
}

static void adamw_matches_a_plain_loop(void) {
    const AdamStep step = {.gradient_scale = 0.7f, .kept = 0.9f, .gain1 = 0.1f, .gain2 = 0.05f,
                           .step_size = 0.3f, .root_scale = 1.5f, .epsilon = 0.01f};
    for (size_t i = 0; i < COUNT(AWKWARD); i++) {
        CASE("%zu", AWKWARD[i]);
        enum { WEIGHT, MOMENTUM, VARIANCE, GRADIENT };
        const Matrix state = random_matrix(4, AWKWARD[i]), expected = copy_of(state);
        for (size_t c = 0; c < state.columns; c++) {
            AT(state, VARIANCE, c) = fabsf(AT(state, VARIANCE, c));
            const double gradient = 0.7 * AT(state, GRADIENT, c);
            const double first = 0.9 * AT(state, MOMENTUM, c) + 0.1 * gradient;
            const double second = 0.95 * AT(state, VARIANCE, c) + 0.05 * gradient * gradient;
            AT(expected, WEIGHT, c) = (float)(0.9 * AT(state, WEIGHT, c) - 0.3 * first / (1.5 * sqrt(second) + 0.01));
            AT(expected, MOMENTUM, c) = (float)first;
            AT(expected, VARIANCE, c) = (float)second;
        }
        adamw_update(row_of(state, WEIGHT), row_of(state, MOMENTUM), row_of(state, VARIANCE), row_of(state, GRADIENT),
                     state.columns, step);
        EXPECT_CLOSE(state, expected, 1e-6);
        end_case();
    }
}

// The five steps as they are usually written, each on the whole matrix.
static Matrix plain_orthogonalize(Matrix x, bool in_bf16) {
    double squares = 0.0;
    EACH_ENTRY(x, r, c) squares += pow(AT(x, r, c), 2);
    EACH_ENTRY(x, r, c) AT(x, r, c) /= (float)fmax(sqrt(squares), 1e-7);
    for (int step = 0; step < 5; step++) {
        if (in_bf16) round_to_bf16(x);
        const Matrix gram = plain_product(x, transposed(x));
        if (in_bf16) round_to_bf16(gram);
        const Matrix cubed = plain_product(gram, x), fifth = plain_product(gram, cubed);
        EACH_ENTRY(x, r, c)
            AT(x, r, c) = (float)(3.4445 * AT(x, r, c) - 4.7750 * AT(cubed, r, c) + 2.0315 * AT(fifth, r, c));
    }
    return x;
}

static void check_muon(Matrix gradient, float momentum_size, double tolerance) {
    const size_t rows = gradient.rows, columns = gradient.columns;
    CASE("%zu x %zu", rows, columns);
    const MuonStep step = {.gradient_scale = 0.7f, .kept = 0.9f, .momentum = 0.95f, .learning_rate = 2.0f};
    const Matrix weights = randomized(nan_matrix_with_stride(rows, columns, columns), 1.0f);
    const Matrix momentum = randomized(nan_matrix_with_stride(rows, columns, columns), momentum_size);
    const Matrix gradients = nan_matrix_with_stride(rows, columns, columns);
    copy_matrix(gradients, gradient);
    const Matrix plain_weights = copy_of(weights), plain_momentum = copy_of(momentum), update = copy_of(momentum);
    EACH_ENTRY(update, r, c) {
        AT(plain_momentum, r, c) = (float)(0.95 * AT(momentum, r, c) + 0.05 * 0.7 * AT(gradient, r, c));
        AT(update, r, c) = (float)(0.95 * AT(plain_momentum, r, c) + 0.05 * 0.7 * AT(gradient, r, c));
    }
    const Matrix as_in_torch = plain_orthogonalize(copy_of(update), true);
    plain_orthogonalize(update, false);
    const double size = 2.0 * 0.2 * sqrt((double)larger(rows, columns));
    EACH_ENTRY(update, r, c) AT(plain_weights, r, c) = (float)(0.9 * AT(weights, r, c) - size * AT(update, r, c));

    Arena arena = {0};
    plan_muon(&arena, smaller(rows, columns), larger(rows, columns), NULL);
    arena = nan_arena(arena);
    const MuonScratch scratch =
        plan_muon(&arena, smaller(rows, columns), larger(rows, columns), nan_floats(MATMUL_SCRATCH_WORDS));
    muon_update(weights, momentum.data, gradients.data, step, &scratch);
    EXPECT_CLOSE(momentum, plain_momentum, 1e-6);
    if (FASTEST_PRECISION->scaled) { // there Muon works in int16, and must beat torch.optim.Muon's bf16
        double ours = 0.0, theirs = 0.0;
        EACH_ENTRY(update, r, c) {
            ours += pow(AT(weights, r, c) - AT(plain_weights, r, c), 2);
            theirs += pow(size * (AT(as_in_torch, r, c) - AT(update, r, c)), 2);
        }
        EXPECT(sqrt(ours) <= sqrt(theirs) + 1e-5);
    } else {
        EXPECT_CLOSE(weights, plain_weights, tolerance);
    }
    end_case();
}

static void muon_matches_the_plain_iteration(void) {
    const size_t sides[] = {1, 3, 16, 33, 67};
    for (size_t r = 0; r < COUNT(sides); r++)
        for (size_t c = 0; c < COUNT(sides); c++) check_muon(random_matrix(sides[r], sides[c]), 0.1f, 1e-4);
}

// Where iterating on the Gram matrix is least accurate, and what the first steps of training look like.
static void muon_stays_accurate_on_gradients_of_low_rank(void) {
    for (size_t rank = 1; rank < 9; rank += 3) {
        const Matrix gradient = plain_product(random_matrix(47, rank), random_matrix(rank, 67));
        check_muon(gradient, 1e-3f, 3e-4);
    }
    check_muon(zero_matrix(17, 33), 0.0f, 1e-6);
}
