// Trains on what stdin holds and writes the results to stdout, for a core that Python cannot load.
//
// In: a SwarmTraining, any frozen weights, the weights, then steps, each a learning rate, inputs and targets.
// Out: the first step's loss and gradients, then the last weights.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "swarm.h"

static void require(bool condition) {
    if (!condition) _Exit(1);
}

int main(void) {
    SwarmTraining training;
    SwarmTrainer *trainer;
    uint64_t bytes;
    require(fread(&training, sizeof training, 1, stdin) == 1 && swarm_trainer_bytes(&training, &bytes) == SWARM_OK);
    const size_t tokens = (size_t)(training.rows * training.seq_len);
    float *frozen = malloc(training.lora.frozen_count * sizeof *frozen + 1);
    require(frozen && fread(frozen, sizeof *frozen, training.lora.frozen_count, stdin) == training.lora.frozen_count);
    training.lora.frozen = frozen;
    void *memory = aligned_alloc(64, bytes);
    int32_t *batch = malloc(2 * tokens * sizeof *batch);
    require(memory && batch && swarm_trainer_init(&training, memset(memory, 0, bytes), bytes, &trainer) == SWARM_OK);
    const SwarmState state = swarm_trainer_state(trainer);
    require(fread(state.weights, sizeof(float), state.parameters, stdin) == state.parameters);
    for (double rate, loss; fread(&rate, sizeof rate, 1, stdin) == 1;) {
        require(fread(batch, sizeof *batch, 2 * tokens, stdin) == 2 * tokens);
        require(swarm_trainer_step(trainer, batch, batch + tokens, training.rows, training.seq_len, rate, &loss) ==
                SWARM_OK);
        if (*state.steps > 1) continue;
        fwrite(&loss, sizeof loss, 1, stdout);
        fwrite(state.gradients, sizeof(float), state.parameters, stdout);
    }
    fwrite(state.weights, sizeof(float), state.parameters, stdout);
    free(frozen);
    free(batch);
    free(memory);
    return 0;
}
