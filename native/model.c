// Checks sizes and token ids, and lays a model out in its arena.
#include "model.h"
#include "kernels/rowwise.h"

enum {
    // With these limits, no product of two sizes, nor any sum of such products over the layers, leaves 64 bits.
    LARGEST_SIZE = 1 << 23,
    MOST_LAYERS = 1 << 12,
    // More tokens at once would gain little in the matmuls, and push the activations out of the cache.
    PASS_TOKENS = 256,
    LOGIT_ROWS = 256,
};
_Static_assert(sizeof(size_t) == 8, "the core needs a 64-bit CPU");

static SwarmStatus check_sizes(const SwarmShape *shape, int64_t seq_len, int64_t rows) {
    const int64_t sizes[] = {shape->vocab_size,          shape->hidden_size,
                             shape->intermediate_size,   shape->num_hidden_layers,
                             shape->num_attention_heads, shape->num_key_value_heads,
                             shape->head_dim,            seq_len,
                             rows};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        if (sizes[i] < 1) return SWARM_BAD_SHAPE;
        if (sizes[i] > LARGEST_SIZE) return SWARM_TOO_LARGE;
    }
    if (shape->head_dim % 2 || shape->num_attention_heads % shape->num_key_value_heads) return SWARM_BAD_SHAPE;
    if (!(shape->rms_norm_eps >= 0 && shape->rope_theta > 0)) return SWARM_BAD_SHAPE;
    if (shape->num_attention_heads * shape->head_dim > LARGEST_SIZE) return SWARM_TOO_LARGE;
    return shape->num_hidden_layers > MOST_LAYERS ? SWARM_TOO_LARGE : SWARM_OK;
}

static SwarmStatus check_lora(const SwarmLora *lora) {
    if (lora->rank < 0 || !isfinite(lora->alpha)) return SWARM_BAD_LORA;
    return lora->rank > LARGEST_SIZE ? SWARM_TOO_LARGE : SWARM_OK;
}

static size_t next_parameters(Model *model, size_t count) {
    model->base_parameters += count;
    return model->base_parameters - count;
}

static Linear plan_linear(const Model *model, Arena *arena, size_t offset, size_t rows, size_t columns, bool packed) {
    Linear linear = {.offset = offset, .rows = rows, .columns = columns};
    if (packed) {
        linear.packed_forward = take_floats(arena, packed_words(model->precision, columns, rows));
        linear.packed_backward = take_floats(arena, packed_words(model->precision, rows, columns));
    }
    return linear;
}

static Linear next_linear(Model *model, Arena *arena, size_t rows, size_t columns, bool packed) {
    return plan_linear(model, arena, next_parameters(model, rows * columns), rows, columns, packed);
}

// For the `rows` of `linear` that follow those of its last adapter. A predictor's adapters all use `shared`.
static void next_adapter(Model *model, Arena *arena, Linear *linear, size_t rows, Matrix shared) {
    Adapter *adapter = &linear->adapters[linear->adapter_count++];
    *adapter = (Adapter){.offset = model->parameters, .rows = rows};
    if (adapter > linear->adapters) adapter->first_row = adapter[-1].first_row + adapter[-1].rows;
    adapter->low = shared.rows ? shared : take_matrix(arena, model->capacity, model->rank);
    model->parameters += model->rank * (linear->columns + rows);
}

static void plan_adapters(Model *model, Arena *arena, Layer *layer, Matrix shared) {
    next_adapter(model, arena, &layer->qkv, model->query_width, shared);
    next_adapter(model, arena, &layer->qkv, model->key_width, shared);
    next_adapter(model, arena, &layer->qkv, model->key_width, shared);
    next_adapter(model, arena, &layer->out, model->width, shared);
    next_adapter(model, arena, &layer->gate_up, model->mlp_width, shared);
    next_adapter(model, arena, &layer->gate_up, model->mlp_width, shared);
    next_adapter(model, arena, &layer->down, model->width, shared);
}

static Activations plan_activations(const Model *model, Arena *arena) {
    Activations kept;
    kept.input = take_matrix(arena, model->capacity, model->width);
    kept.qkv = take_matrix(arena, model->capacity, model->query_width + 2 * model->key_width);
    kept.log_sums = take_matrix(arena, model->capacity, model->heads);
    kept.attended = take_matrix(arena, model->capacity, model->query_width);
    kept.middle = take_matrix(arena, model->capacity, model->width);
    kept.gate_up = take_matrix(arena, model->capacity, 2 * model->mlp_width);
    return kept;
}

// In the order of swarm.model.Layout.
static void plan_layers(Model *model, Arena *arena, bool tied, bool training) {
    const size_t width = model->width;
    // Packed copies of a frozen base would be most of a worker's memory, and would save it little time.
    const bool packed = training && !model->rank;
    const Matrix shared_low = model->rank && !training ? take_matrix(arena, model->capacity, model->rank) : (Matrix){0};
    model->layers = take(arena, model->layer_count, sizeof(Layer));
    next_parameters(model, model->vocabulary * width);
    Layer layer = {0};
    for (size_t index = 0; index < model->layer_count; index++) {
        layer.attention_norm = next_parameters(model, width);
        layer.qkv = next_linear(model, arena, model->query_width + 2 * model->key_width, width, packed);
        layer.out = next_linear(model, arena, width, model->query_width, packed);
        layer.mlp_norm = next_parameters(model, width);
        layer.gate_up = next_linear(model, arena, 2 * model->mlp_width, width, packed);
        layer.down = next_linear(model, arena, width, model->mlp_width, packed);
        if (model->rank) plan_adapters(model, arena, &layer, shared_low);
        if (training || index == 0) layer.kept = plan_activations(model, arena);
        if (!training) layer.cache = take_matrix(arena, model->seq_len, 2 * model->key_width);
        if (model->layers) model->layers[index] = layer;
    }
    model->final_norm = next_parameters(model, width);
    const size_t head = tied ? 0 : next_parameters(model, model->vocabulary * width);
    model->head = plan_linear(model, arena, head, model->vocabulary, width, packed);
}

SwarmStatus plan_model(Model *model, Arena *arena, const SwarmShape *shape, const SwarmLora *lora, int64_t seq_len,
                       int64_t rows, bool training) {
    SwarmStatus status = check_sizes(shape, seq_len, rows);
    if (status == SWARM_OK) status = check_lora(lora);
    if (status != SWARM_OK) return status;
    *model = (Model){
        .vocabulary = (size_t)shape->vocab_size,
        .width = (size_t)shape->hidden_size,
        .mlp_width = (size_t)shape->intermediate_size,
        .layer_count = (size_t)shape->num_hidden_layers,
        .heads = (size_t)shape->num_attention_heads,
        .head_dim = (size_t)shape->head_dim,
        .query_width = (size_t)(shape->num_attention_heads * shape->head_dim),
        .key_width = (size_t)(shape->num_key_value_heads * shape->head_dim),
        .seq_len = (size_t)seq_len,
        .capacity = smaller((size_t)rows, divide_up(PASS_TOKENS, (size_t)seq_len)) * (size_t)seq_len,
        .epsilon = (float)shape->rms_norm_eps,
        .precision = training ? FASTEST_PRECISION : &FP32,
        .rank = (size_t)lora->rank,
        .lora_scale = lora->rank ? (float)(lora->alpha / (double)lora->rank) : 0.0f,
    };
    plan_layers(model, arena, shape->tie_word_embeddings, training);
    if (!model->rank) model->parameters = model->base_parameters;
    model->weights = take_floats(arena, model->parameters);
    model->base = model->rank ? (float *)lora->frozen : model->weights;
    if (model->rank && training)
        for (size_t i = 0; i < MOST_ADAPTERS; i++) model->d_low[i] = take_matrix(arena, model->capacity, model->rank);
    model->rope = take_matrix(arena, model->seq_len, model->head_dim);
    model->output = take_matrix(arena, model->capacity, model->width);
    model->normed = take_matrix(arena, model->capacity, model->width);
    model->activated = take_matrix(arena, model->capacity, model->mlp_width);
    model->scored = take_matrix(arena, smaller(LOGIT_ROWS, model->capacity), model->width);
    model->logits = take_matrix(arena, model->scored.rows, model->vocabulary);
    model->attention = plan_attention(arena, model->head_dim, model->seq_len, training);
    model->matmul_scratch = take_floats(arena, MATMUL_SCRATCH_WORDS);
    if (!arena->memory) return SWARM_OK;
    if (model->rank && (!lora->frozen || lora->frozen_count != model->base_parameters)) return SWARM_BAD_FROZEN;
    rope_table(model->rope, shape->rope_theta);
    return SWARM_OK;
}

SwarmStatus check_tokens(const Model *model, const int32_t *tokens, size_t count, int32_t lowest) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < lowest || tokens[i] >= (int32_t)model->vocabulary) return SWARM_BAD_TOKEN;
    return SWARM_OK;
}

SwarmStatus check_batch(const Model *model, const int32_t *inputs, const int32_t *targets, int64_t rows,
                        int64_t length) {
    if (rows < 0 || length < 1 || length > (int64_t)model->seq_len) return SWARM_BAD_LENGTH;
    if (rows > INT64_MAX / length) return SWARM_TOO_LARGE;
    const size_t count = (size_t)(rows * length);
    const SwarmStatus status = check_tokens(model, inputs, count, 0);
    return status != SWARM_OK ? status : check_tokens(model, targets, count, -1);
}
