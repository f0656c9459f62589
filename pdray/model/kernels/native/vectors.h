// Vectors of the CPU's own width, in the vector extensions that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr long LANES = 16;
#elif defined(__AVX__)
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr float INF = __builtin_inff();

constexpr long min(long a, long b) { return a < b ? a : b; }
constexpr long max(long a, long b) { return a > b ? a : b; }
constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

// A compiler fuses a * b + c where it sees fit, which may differ between two loops. The invariant build forbids that.
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(INVARIANT) && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#else
    return a * b + c;
#endif
}

template <int... I> constexpr Ints lane_numbers(std::integer_sequence<int, I...>) { return Ints{I...}; }
constexpr auto EACH_LANE = std::make_integer_sequence<int, LANES>();
constexpr Ints LANE = lane_numbers(EACH_LANE);

// Within each SPAN lanes, every other run of RUN lanes of `a` and then of `b`.
template <int FIRST, int RUN, int SPAN> constexpr int alternate_lane(int lane) {
    int taken = (lane % SPAN / RUN * 2 + FIRST) * RUN + lane % RUN;
    return taken / SPAN * LANES + lane / SPAN * SPAN + taken % SPAN;
}
template <int FIRST, int RUN, int SPAN, int... I>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, alternate_lane<FIRST, RUN, SPAN>(I)...);
#else
    constexpr Ints lanes{alternate_lane<FIRST, RUN, SPAN>(I)...};
    return __builtin_shuffle(a, b, lanes);
#endif
}
INLINE Floats evens(Floats a, Floats b) { return alternate<0, 1, LANES>(a, b, EACH_LANE); }
INLINE Floats odds(Floats a, Floats b) { return alternate<1, 1, LANES>(a, b, EACH_LANE); }
template <int RUN = 1, int SPAN = LANES> INLINE Floats add_pairs(Floats a, Floats b) {
    return alternate<0, RUN, SPAN>(a, b, EACH_LANE) + alternate<1, RUN, SPAN>(a, b, EACH_LANE);
}

INLINE float sum_of(Floats x) {
    UNROLLED for (long n = LANES; n > 1; n /= 2) x = add_pairs(x, x);
    return x[0];
}

INLINE float max_of(Floats x) {
    UNROLLED for (long n = LANES; n > 1; n /= 2) x = max(evens(x, x), odds(x, x));
    return x[0];
}

inline void transpose(Floats* square) {
    Floats rows[LANES], next[LANES];
    UNROLLED for (long i = 0; i < LANES; i++) rows[i] = square[i];
    UNROLLED for (long n = LANES; n > 1; n /= 2) {
        UNROLLED for (long i = 0; i < LANES / 2; i++) {
            next[i] = evens(rows[2 * i], rows[2 * i + 1]);
            next[i + LANES / 2] = odds(rows[2 * i], rows[2 * i + 1]);
        }
        UNROLLED for (long i = 0; i < LANES; i++) rows[i] = next[i];
    }
    UNROLLED for (long i = 0; i < LANES; i++) square[i] = rows[i];
}

constexpr float LOG2_E = 1.44269504f;
constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the nearest integer in the low bits, as an exponent

// Within one unit in the last place. Gives 0 for results too small to be normal.
INLINE Floats exp(Floats x) {
    constexpr float LN2_HIGH = 0x1.62ep-1f, LN2_LOW = 0.6931471805599453 - LN2_HIGH;
    Floats shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
    Floats r = x - n * LN2_HIGH - n * LN2_LOW;
    Floats series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    Floats result = (series * (r * r) + r + 1.f) * Floats(Words(shifted) << 23);
    return select(x < -87.3f, Floats{}, select(x > 88.3f, splat(INF), result));
}

// For x of at most 0, and a result that is about to be rounded to bfloat16. The error is below 2^-14.
INLINE Floats rough_exp2(Floats x) {
    x = max(splat(-127), x);
    Floats shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
    return ((((r * 0.009618f + 0.055838f) * r + 0.240242f) * r + 0.693137f) * r + 1.f) * Floats(Words(shifted) << 23);
}

template <long BYTES = 1> INLINE void prefetch(const void* first) {
    UNROLLED for (long i = 0; i < BYTES; i += 64) __builtin_prefetch(static_cast<const char*>(first) + i, 0, 2);
}

template <class V> __attribute__((noinline, cold)) V read_part(const void* source, long bytes) {
    V vector{};
    std::memcpy(&vector, source, bytes);
    return vector;
}

// Touches no more than `count` elements, and fills the other lanes with 0.
template <class V, class T> INLINE V read(const T* source, long count) {
    if (__builtin_expect(count < long(sizeof(V) / sizeof(T)), 0)) return read_part<V>(source, count * sizeof(T));
    V vector;
    std::memcpy(&vector, source, sizeof(V));
    return vector;
}

template <class V> __attribute__((noinline, cold)) void write_part(void* target, V vector, long bytes) {
    std::memcpy(target, &vector, bytes);
}

template <class V, class T> INLINE void write(T* target, V vector, long count) {
    if (__builtin_expect(count < long(sizeof(V) / sizeof(T)), 0)) return write_part(target, vector, count * sizeof(T));
    std::memcpy(target, &vector, sizeof(V));
}

INLINE Words widen(Shorts x) {
#if defined(__AVX512F__) && !defined(__clang__)
    Words wide;  // GCC would convert each half by itself
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
#else
    return __builtin_convertvector(x, Words);
#endif
}

INLINE Floats load(const float* source, long count) { return read<Floats>(source, count); }
INLINE void store(float* target, Floats x, long count) { write(target, x, count); }

INLINE Floats load(const BFloat16* source, long count) { return Floats(widen(read<Shorts>(source, count)) << 16); }
INLINE void store(BFloat16* target, Floats x, long count) {
    Words bits = x == x ? Words(x) + 0x7fff + (Words(x) >> 16 & 1) : ~Words{};  // to the nearest, ties to even
    write(target, __builtin_convertvector(bits >> 16, Shorts), count);
}

// Done by hand, because GCC has no float16 type on x86 before version 12. The exponents' biases differ by 112.
INLINE Floats load(const Float16* source, long count) {
    Words bits = widen(read<Shorts>(source, count)), size = bits & 0x7fff;
    Floats x = Floats((size << 13) + (112 << 23));
    x = select(size < 0x400, __builtin_convertvector(Ints(size), Floats) * 0x1p-24f, x);
    x = select(size >= 0x7c00, Floats(Words(x) | 0x7f800000), x);
    return Floats(Words(x) | (bits & 0x8000) << 16);
}
INLINE void store(Float16* target, Floats x, long count) {
    Words size = Words(x) & 0x7fffffff;
    Words bits = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    bits = Floats(size) < 0x1p-14f ? Words(Floats(size) + 0.5f) & 0x7ff : bits;  // floats near 0.5 are 2^-24 apart
    bits = Floats(size) >= 65520.f ? Words{} + 0x7c00 : bits;
    bits = x == x ? bits : Words{} + 0x7e00;
    write(target, __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Shorts), count);
}
