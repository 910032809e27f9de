// Cuts a product into blocks of the right operand that fit the cache, and runs every strip of rows past each.
#include "matmul.h"
#include "pack.h"

typedef struct {
    size_t depth, columns;
} BlockSize;

// Equal parts, so that no block is left too small to pay for its overhead.
static size_t even_part(size_t total, size_t at_most, size_t unit) {
    return round_up(divide_up(total, divide_up(total, at_most / unit * unit)), unit);
}

static BlockSize block_size(const Precision *precision, Matrix right, size_t block_words) {
    const size_t words = even_part(divide_up(right.rows, precision->numbers_per_word), BLOCK_DEPTH, LINE_FLOATS);
    return (BlockSize){words * precision->numbers_per_word,
                       even_part(right.columns, block_words / words, TILE_COLUMNS)};
}

static Matrix block_of(Matrix right, BlockSize size, size_t k, size_t first) {
    const Matrix band = rows_of(right, k, smaller(size.depth, right.rows - k));
    return columns_of(band, first, smaller(size.columns, right.columns - first));
}

size_t packed_words(const Precision *precision, size_t depth, size_t columns) {
    const size_t words = divide_up(depth, precision->numbers_per_word);
    return panel_words(words + divide_up(words, BLOCK_DEPTH) * precision->scaled, columns);
}

// Blocks lie in the order of their use, so a product reads the packed operand from start to end.
void pack_right(const Precision *precision, float *to, Matrix right) {
    const BlockSize size = block_size(precision, right, BLOCK_WORDS);
    for (size_t first = 0; first < right.columns; first += size.columns)
        for (size_t k = 0; k < right.rows; k += size.depth) {
            const Matrix block = block_of(right, size, k, first);
            precision->pack_panels(to, block);
            to += packed_words(precision, block.rows, block.columns);
        }
}

typedef struct {
    size_t k, first; // where it starts in the right operand
    Matrix numbers;
    Panels panels;
    const float *upcoming; // the next block, if that is packed already
    size_t upcoming_words;
} Block;

static void multiply_block(const Product *product, const Block *block, float *packed_strip) {
    const size_t first = block->first;
    const Matrix out = columns_of(product->out, first, block->numbers.columns);
    const Matrix left = columns_of(product->left, block->k, block->numbers.rows);
    const Matrix addend = block->k > 0 ? product->out : product->addend;
    const size_t tiles_per_strip = divide_up(out.columns, TILE_COLUMNS);
    const size_t tiles = divide_up(out.rows, TILE_ROWS) * tiles_per_strip;
    Strip strip = {.right = block->panels,
                   .addend_stride = addend.row_stride,
                   .upcoming = block->upcoming,
                   .upcoming_lines_per_tile = block->upcoming_words / LINE_FLOATS / tiles};
    for (size_t top = product->symmetric ? first : 0, rows; top < out.rows; top += rows) {
        // The short strip comes first, where a triangle is narrowest.
        rows = (out.rows - top - 1) % product->precision->strip_rows + 1;
        strip.out = rows_of(out, top, rows);
        if (product->symmetric) strip.out.columns = smaller(out.columns, round_up(top + rows - first, TILE_COLUMNS));
        strip.left = product->precision->pack_strip(packed_strip, rows_of(left, top, rows));
        if (addend.data) strip.addend = entry_of(addend, top, first);
        product->precision->multiply_strip(&strip);
        if (strip.upcoming)
            strip.upcoming += rows / TILE_ROWS * tiles_per_strip * strip.upcoming_lines_per_tile * LINE_FLOATS;
    }
}

static void mirror_lower_triangle(Matrix m) {
    for (size_t top = 0; top < m.rows; top += VLEN)
        for (size_t first = 0; first <= top; first += VLEN) {
            vec square[VLEN];
            load_square(square, m, top, first, 1, NULL, load_fp32);
            UNROLLED for (size_t i = 0; i < VLEN; i++) {
                if (first + i >= m.rows) continue;
                if (first == top) square[i] = vfirst(load_numbers(m, top + i, top), i, square[i]);
                vstore_upto(entry_of(m, first + i, top), square[i], m.columns - top);
            }
        }
}

void matmul(const Product *product, float *scratch) {
    const Precision *precision = product->precision;
    const Matrix right = product->right;
    const bool wide = product->left.column_stride != 1 && !product->packed;
    const BlockSize size = block_size(precision, right, wide ? WIDE_BLOCK_WORDS : BLOCK_WORDS);
    Block block = {.upcoming = product->packed};
    size_t unread = packed_words(precision, right.rows, right.columns);
    for (block.first = 0; block.first < right.columns; block.first += size.columns)
        for (block.k = 0; block.k < right.rows; block.k += size.depth) {
            block.numbers = block_of(right, size, block.k, block.first);
            if (product->packed) {
                const size_t words = packed_words(precision, block.numbers.rows, block.numbers.columns);
                block.panels = (Panels){block.upcoming, packed_words(precision, block.numbers.rows, TILE_COLUMNS)};
                block.upcoming += words;
                unread -= words;
                block.upcoming_words = smaller(unread, words);
            } else {
                block.panels = precision->pack_panels(scratch, block.numbers);
            }
            multiply_block(product, &block, scratch + PANELS_SCRATCH_WORDS);
        }
    if (product->symmetric) mirror_lower_triangle(product->out);
}
