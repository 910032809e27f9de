// Products in fp32, which every kernel set has.
#include "pack.h"
#include "tile.h"

Panels pack_panels_fp32(float *to, Matrix right) { return pack_panels_with(to, right, 1, load_fp32, load_fp32); }

static Matrix pack_strip_fp32(float *to, Matrix left) {
    return left.column_stride == 1 ? left : pack_transposed_strip(to, left, 1, load_fp32);
}

static inline vec multiply_add_numbers(vec a, vec b, vec sum) { return vfma(a, b, sum); }
NEVER_INLINE void multiply_tile_fp32(const Tile *tile) { multiply_tile_with(tile, multiply_add_numbers); }
void multiply_strip_fp32(const Strip *strip) { multiply_strip_with(strip, multiply_tile_fp32); }

// The sum is a factor, or a CPU with no fused multiply-add could do all the multiplying before the loop.
static inline vec link_numbers(vec sum, vec factor) { return vfma(sum, factor, factor); }
static double peak_loop_fp32(int64_t repeats) { return 2 * peak_loop_with(repeats, link_numbers); }

const Precision FP32 = {.name = "fp32",
                        .numbers_per_word = 1,
                        .strip_rows = TILE_ROWS,
                        .pack_panels = pack_panels_fp32,
                        .pack_strip = pack_strip_fp32,
                        .multiply_strip = multiply_strip_fp32,
                        .peak_loop = peak_loop_fp32};
