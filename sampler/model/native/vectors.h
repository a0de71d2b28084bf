// The processor's vectors, and an exponential that the compiler can spread over them.

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define PRAGMA(text) _Pragma(#text)
#define SIMD_OF(lanes, clauses) PRAGMA(omp simd simdlen(lanes) clauses)
#define SIMD(clauses) SIMD_OF(LANES, clauses)

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), may_alias));

typedef union {
    float number;
    uint32_t bits;
} word;

// BFLOAT16 says whether the tensors are that or float32. Sums are always in float32.
#if BFLOAT16
typedef uint16_t real;
static inline float load(real x) { return (word){.bits = (uint32_t)x << 16}.number; }
static inline real store(float x) {
    uint32_t bits = (word){x}.bits;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
static inline float load(real x) { return x; }
static inline real store(float x) { return x; }
#endif

// A product's operands come in terms of 32 bits: one float, or two bfloat16s where the processor
// multiplies those at twice the rate. Those that have a matrix unit don't.
#if BFLOAT16 && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#include <immintrin.h>
#define PACKED 2
static inline float term(const float *x, int step) {
    uint32_t first = (word){x[0]}.bits + 0x8000, second = (word){x[step]}.bits + 0x8000;
    return (word){.bits = first >> 16 | (second & 0xFFFF0000)}.number;
}
static inline vector add_product(vector sum, float a, vector b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}
#else
#define PACKED 1
static inline float term(const float *x, int step) { return *x; }
static inline vector add_product(vector sum, float a, vector b) { return sum + a * b; }
#endif

// e^x for x <= 0, to float's precision: a power of two, times a series for what is left.
static inline float exponential(float x) {
    // Adding this rounds to a whole number, and leaves that number in the lowest bits.
    const float rounder = 0x1.8p23f;
    word twos = {x * 1.44269504f + rounder};
    float whole = twos.number - rounder;
    // ln 2 in two parts, of which the first multiplies exactly.
    float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    float series = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * series)));
    word power = {.bits = (twos.bits + 127) << 23};
    return x < -80 ? 0 : series * power.number;
}
