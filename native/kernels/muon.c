// Muon: Nesterov momentum, made nearly orthogonal by five Newton-Schulz steps.
//
// For a wide X, one step is X <- Z X, where Z = a + b R + c R^2 and R = X X^T. The next R is then Z R Z, so
// several steps can run on the small square R alone, and X is multiplied once by the product of their Zs. All these
// squares are polynomials in the first R, so their products are symmetric and cost half.
//
// X is kept scaled by the fourth root of c. Z is then (R + s)^2 + a - s^2, where s = b / (2 sqrt(c)): one product,
// with only diagonals to change around it.
#include "matmul.h"
#include "rowwise.h"
#include "update.h"

// torch.optim.Muon's defaults.
static const float NEWTON_A = 3.4445f, NEWTON_B = -4.7750f, NEWTON_C = 2.0315f, SMALLEST_NORM = 1e-7f;

// Working on R magnifies rounding errors: int16's are small enough for that, and bf16's are not.
#ifdef HAS_INT16
#define MUON_PRECISION (&INT16)
#else
#define MUON_PRECISION (&FP32)
#endif

MuonScratch plan_muon(Arena *arena, size_t shorter_side, size_t longer_side, float *matmul_scratch) {
    MuonScratch scratch = {.matmul = matmul_scratch};
    const size_t either_way =
        larger(shorter_side * padded_stride(longer_side), longer_side * padded_stride(shorter_side));
    for (size_t i = 0; i < 2; i++) scratch.matrices[i] = take_floats(arena, either_way);
    for (size_t i = 0; i < 4; i++) scratch.squares[i] = take_matrix(arena, shorter_side, shorter_side).data;
    return scratch;
}

static void symmetric_product(Matrix out, Matrix left, Matrix right, const MuonScratch *scratch) {
    matmul(&(Product){MUON_PRECISION, .out = out, .left = left, .right = right, .symmetric = true}, scratch->matmul);
}

// out = x_scale * x + y_scale * y
static void combine(Matrix out, float x_scale, Matrix x, float y_scale, Matrix y) {
    for (size_t r = 0; r < out.rows; r++)
        for (size_t i = 0; i < out.columns; i += VLEN) {
            const size_t left = out.columns - i;
            const vec scaled = vload_upto(row_of(x, r) + i, left) * vsplat(x_scale);
            vstore_upto(row_of(out, r) + i, vfma(vload_upto(row_of(y, r) + i, left), vsplat(y_scale), scaled), left);
        }
}

static void swap_matrices(Matrix *a, Matrix *b) {
    const Matrix first = *a;
    *a = *b;
    *b = first;
}

static void set_factor(Matrix factor, Matrix gram, float *saved_diagonal, const MuonScratch *scratch) {
    const float shift = NEWTON_B / (2 * sqrtf(NEWTON_C));
    for (size_t i = 0; i < gram.rows; i++) {
        saved_diagonal[i] = *entry_of(gram, i, i); // taking the shift off again would round small entries away
        *entry_of(gram, i, i) += shift;
    }
    symmetric_product(factor, gram, gram, scratch);
    for (size_t i = 0; i < gram.rows; i++) {
        *entry_of(gram, i, i) = saved_diagonal[i];
        *entry_of(factor, i, i) += NEWTON_A - shift * shift;
    }
}

static void newton_schulz(Matrix out, Matrix x, int steps, const MuonScratch *scratch) {
    const bool tall = x.rows > x.columns;
    const Matrix wide = tall ? transposed(x) : x;
    const size_t side = wide.rows;
    Matrix gram = padded(scratch->squares[0], side, side), factor = padded(scratch->squares[1], side, side);
    Matrix total = padded(scratch->squares[2], side, side), spare = padded(scratch->squares[3], side, side);
    symmetric_product(gram, wide, transposed(wide), scratch);
    for (int step = 0; step < steps; step++) {
        set_factor(factor, gram, spare.data, scratch);
        if (step + 1 < steps) {
            symmetric_product(spare, factor, gram, scratch);
            symmetric_product(gram, spare, factor, scratch);
        }
        if (step == 0) {
            swap_matrices(&total, &factor);
        } else {
            symmetric_product(spare, factor, total, scratch);
            swap_matrices(&total, &spare);
        }
    }
    matmul(&(Product){MUON_PRECISION, .out = out, .left = tall ? x : total, .right = tall ? total : x},
           scratch->matmul);
}

// Advances the momentum, and sets `out` to the gradient with a look ahead along it.
static void look_ahead(Matrix out, float *momentum, const float *gradients, MuonStep step) {
    for (size_t r = 0; r < out.rows; r++, momentum += out.columns, gradients += out.columns)
        for (size_t i = 0; i < out.columns; i += VLEN) {
            const size_t left = out.columns - i;
            const vec gradient = vload_upto(gradients + i, left) * vsplat(step.gradient_scale);
            const vec average = vfma(vload_upto(momentum + i, left) - gradient, vsplat(step.momentum), gradient);
            vstore_upto(momentum + i, average, left);
            vstore_upto(row_of(out, r) + i, vfma(average - gradient, vsplat(step.momentum), gradient), left);
        }
}

void muon_update(Matrix weights, float *momentum, const float *gradients, MuonStep step, const MuonScratch *scratch) {
    const Matrix x = padded(scratch->matrices[0], weights.rows, weights.columns);
    const Matrix halfway = padded(scratch->matrices[1], weights.rows, weights.columns);
    look_ahead(x, momentum, gradients, step);
    double squares = 0.0;
    for (size_t r = 0; r < x.rows; r++) squares += sum_of_squares(row_of(x, r), x.columns);
    const float scale = sqrtf(sqrtf(NEWTON_C));
    combine(x, scale / fmaxf((float)sqrt(squares), SMALLEST_NORM), x, 0.0f, x);
    // Each step multiplies R's rounding errors by up to a^2, so R is formed anew after the second.
    newton_schulz(halfway, x, 2, scratch);
    newton_schulz(x, halfway, 3, scratch);
    const float like_adamw = 0.2f * sqrtf((float)larger(x.rows, x.columns));
    combine(weights, step.kept, weights, -step.learning_rate * like_adamw / scale, x);
}
