// A stand-in for libnvidia-ml, for the real Python binding to load.
// The folder in FAKE_NVML has a file for each GPU, named by its number: the pids that compute on it, or "lost".
// A file named "broken" there makes NVML fail to start.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, MISMATCH = 18 };

typedef struct {
    unsigned pid;
    unsigned long long used_memory;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;

static FILE *open_entry(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return fopen(path, "r");
}

static FILE *open_gpu(unsigned number) {
    char name[16];
    snprintf(name, sizeof name, "%u", number);
    return open_entry(name);
}

static int exists(FILE *file) { return file && fclose(file) == 0; }
static unsigned number_of(void *device) { return (unsigned)(uintptr_t)device - 1; }

int nvmlInitWithFlags(unsigned flags) { return exists(open_entry("broken")) ? MISMATCH : SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetMemoryInfo(void *device, void *memory) { return NOT_SUPPORTED; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; exists(open_gpu(*count));) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned number, void **device) {
    *device = (void *)(uintptr_t)(number + 1);
    return exists(open_gpu(number)) ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(void *device, char *name, unsigned size) {
    snprintf(name, size, "Stand-in GPU");
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%uabcdef0", number_of(device));
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, ProcessInfo *found) {
    FILE *file = open_gpu(number_of(device));
    if (!file) return GPU_IS_LOST;
    const unsigned room = *count;
    unsigned pid;
    for (*count = 0; fscanf(file, "%u", &pid) == 1; ++*count)
        if (*count < room) found[*count] = (ProcessInfo){.pid = pid};
    const int is_lost = !feof(file);
    fclose(file);
    return is_lost ? GPU_IS_LOST : *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
