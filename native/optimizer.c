#include "optimizer.h"

Optimizer plan_optimizer(Arena *arena, const Model *model, const SwarmOptimizer *settings) {
    Optimizer optimizer = {.settings = *settings, .variances = model->parameters};
    if (settings->muon) {
        // Every hidden matrix has the model's width on one side.
        const size_t width = model->width, other_side = larger(model->query_width, model->mlp_width);
        const size_t per_layer = width * (2 * model->query_width + 2 * model->key_width + 3 * model->mlp_width);
        optimizer.variances -= model->layer_count * per_layer;
        optimizer.muon = plan_muon(arena, smaller(width, other_side), larger(width, other_side), model->matmul_scratch);
    }
    optimizer.momentum = take_floats(arena, model->parameters);
    optimizer.variance = take_floats(arena, optimizer.variances);
    return optimizer;
}

// A walk along the flat vector, one tensor after another.
typedef struct {
    const Optimizer *optimizer;
    Model *model;
    const float *gradients;
    size_t offset, variance_offset;
    AdamStep adam;
    MuonStep muon;
} Walk;

static void step_adamw(Walk *walk, size_t count, bool decayed) {
    AdamStep step = walk->adam;
    if (!decayed) step.kept = 1.0f;
    adamw_update(walk->model->weights + walk->offset, walk->optimizer->momentum + walk->offset,
                 walk->optimizer->variance + walk->variance_offset, walk->gradients + walk->offset, count, step);
    walk->offset += count;
    walk->variance_offset += count;
    lap(&walk->model->profile, SWARM_ADAMW);
}

static void step_norm(Walk *walk) { step_adamw(walk, walk->model->width, false); }
static void step_embeddings(Walk *walk) { step_adamw(walk, walk->model->vocabulary * walk->model->width, true); }

static void step_hidden(Walk *walk, size_t rows, size_t columns) {
    if (!walk->optimizer->settings.muon) {
        step_adamw(walk, rows * columns, true);
        return;
    }
    muon_update(dense(walk->model->weights + walk->offset, rows, columns), walk->optimizer->momentum + walk->offset,
                walk->gradients + walk->offset, walk->muon, &walk->optimizer->muon);
    walk->offset += rows * columns;
    lap(&walk->model->profile, SWARM_MUON);
}

static void step_layer(Walk *walk) {
    const Model *model = walk->model;
    step_norm(walk);
    step_hidden(walk, model->query_width, model->width);
    step_hidden(walk, model->key_width, model->width);
    step_hidden(walk, model->key_width, model->width);
    step_hidden(walk, model->width, model->query_width);
    step_norm(walk);
    step_hidden(walk, model->mlp_width, model->width);
    step_hidden(walk, model->mlp_width, model->width);
    step_hidden(walk, model->width, model->mlp_width);
}

bool apply_gradients(Optimizer *optimizer, Model *model, const float *gradients, double learning_rate) {
    const SwarmOptimizer *settings = &optimizer->settings;
    const double norm = sqrt(sum_of_squares(gradients, model->parameters));
    lap(&model->profile, SWARM_CLEAR_AND_CLIP);
    if (!isfinite(norm)) return false;
    // The 1e-6 is clip_grad_norm_'s, so that engines agree.
    const float scale = settings->max_grad_norm > 0 ? (float)fmin(1.0, settings->max_grad_norm / (norm + 1e-6)) : 1.0f;
    const float kept = (float)(1.0 - learning_rate * settings->weight_decay);
    const double steps = (double)++optimizer->steps;
    Walk walk = {
        .optimizer = optimizer,
        .model = model,
        .gradients = gradients,
        .adam = {.gradient_scale = scale,
                 .kept = kept,
                 .gain1 = (float)(1.0 - settings->beta1),
                 .gain2 = (float)(1.0 - settings->beta2),
                 .step_size = (float)(learning_rate / (1.0 - pow(settings->beta1, steps))),
                 .root_scale = (float)(1.0 / sqrt(1.0 - pow(settings->beta2, steps))),
                 .epsilon = (float)settings->epsilon},
        .muon = {.gradient_scale = scale,
                 .kept = kept,
                 .momentum = (float)settings->muon_momentum,
                 .learning_rate = (float)learning_rate},
    };
    if (model->rank) {
        step_adamw(&walk, model->parameters, true);
        return true;
    }
    step_embeddings(&walk);
    for (size_t layer = 0; layer < model->layer_count; layer++) step_layer(&walk);
    step_norm(&walk);
    if (model->head.offset > 0) step_embeddings(&walk);
    return true;
}
