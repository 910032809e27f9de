// AVX-512, with an instruction that multiplies two pairs of int16 numbers per lane and adds both in int32.
// Each lane of a `vec` from here holds such a pair, or such a sum.
#pragma once
#include "avx512.h"

#define HAS_INT16

// Lane i holds the low halves of lanes 2i and 2i + 1 of the 32.
INLINE vec vpair_neighbours(vec first, vec second) {
    const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const __m512i even = _mm512_slli_epi32(lanes, 2), odd = _mm512_add_epi32(even, _mm512_set1_epi32(2));
    const __m512i order = _mm512_or_si512(even, _mm512_slli_epi32(odd, 16));
    return (vec)_mm512_permutex2var_epi16((__m512i)first, order, (__m512i)second);
}

// Lane i holds the low halves of a[i] and b[i].
INLINE vec vpair_lanes(vec a, vec b) {
    return (vec)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)a, _mm512_slli_epi32((__m512i)b, 16));
}

INLINE vec vfma_pairs(vec a, vec b, vec c) { return (vec)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b); }

INLINE vec vfrom_integers(vec sums) {
#ifdef __AVX512F__ // not under emulation
    __asm__("" : "+v"(sums)); // or gcc 12 keeps each sum twice, once of either type, and runs out of registers
#endif
    typedef int32_t integers __attribute__((vector_size(sizeof(vec))));
    return __builtin_convertvector((integers)sums, vec);
}
