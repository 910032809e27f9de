// Which kernel sets this machine can run. Built without any -m flag, so it runs wherever it compiles.
#include <string.h>

#include "swarm.h"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(unsigned number, unsigned subleaf) {
    Leaf leaf = {0, 0, 0, 0}; // stays zero if the CPU has no such leaf
    __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// A CPU may have wide registers that its operating system does not save when it switches threads.
static bool system_saves(unsigned registers) {
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE)) return false;
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

// An older compiler cannot build the avx512bf16 set.
#if __has_include(<avx512bf16intrin.h>)
#define COMPILER_HAS_BF16 true
#else
#define COMPILER_HAS_BF16 false
#endif

enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, HAS_AVX512_VNNI = 1 << 11, HAS_AVX512_BF16 = 1 << 5 };

static bool runs_vector_set(const char *name) {
    const bool avx2 =
        system_saves(SAVES_YMM) && has_all(cpuid(1, 0).ecx, bit_AVX | bit_FMA) && has_all(cpuid(7, 0).ebx, bit_AVX2);
    const bool avx512 =
        avx2 && system_saves(SAVES_ZMM) && has_all(cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW);
    if (strcmp(name, "avx2") == 0) return avx2;
    if (strcmp(name, "avx512") == 0) return avx512;
    if (strcmp(name, "avx512vnni") == 0) return avx512 && has_all(cpuid(7, 0).ecx, HAS_AVX512_VNNI);
    return strcmp(name, "avx512bf16") == 0 && COMPILER_HAS_BF16 && avx512 && has_all(cpuid(7, 1).eax, HAS_AVX512_BF16);
}
#elif defined(__aarch64__)
static bool runs_vector_set(const char *name) { return strcmp(name, "neon") == 0; }
#else
static bool runs_vector_set(const char *name) {
    (void)name;
    return false;
}
#endif

bool swarm_cpu_runs(const char *kernel_set) {
    return strcmp(kernel_set, "generic") == 0 || runs_vector_set(kernel_set);
}
