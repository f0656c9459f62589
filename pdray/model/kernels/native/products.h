// The two inner loops from which matrix products and attention are built. Both add up in float32.
#pragma once

#include "vectors.h"

// An operand is a 32-bit word: two bfloat16 where the CPU multiplies such pairs, and otherwise one float32.
#ifdef __AVX512BF16__
template <class T> constexpr long PER_WORD = std::is_same_v<T, BFloat16> ? 2 : 1;
#else
template <class T> constexpr long PER_WORD = 1;
#endif
typedef uint32_t Word __attribute__((may_alias, aligned(2)));

template <class T> INLINE Floats load_operands(const T* source, long count) {
    if constexpr (PER_WORD<T> == 2) return read<Floats>(source, count);
    return load(source, count);
}

template <long PAIRING> INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    if constexpr (PAIRING == 1) return fused(a, b, sum);
#ifdef __AVX512BF16__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the intrinsic's header takes long to compile
#endif
    return sum;
}

// GCC would read the operand again for each product, and the loads would then take longer than the products.
INLINE Floats in_register(Floats operands) {
#ifdef __AVX__
    __asm__("" : "+v"(operands));
#endif
    return operands;
}

// A tile's sums fill three quarters of x86's vector registers.
#if defined(__AVX512F__)
constexpr long TILE_ROWS = 8;
#else
constexpr long TILE_ROWS = 4;
#endif
constexpr long TILE_PANELS = 3;
static_assert(LANES % TILE_ROWS == 0, "whole tiles are written into buffers that are padded to whole vectors");

// Operands that are read one at a time, and so may lie in any order.
struct Matrix {
    const Word* data;
    long rows, steps, row_stride, step_stride;
};

// Rows of vectors. In a panel proper, each lane belongs to a different token or query.
struct Panels {
    Floats* data;
    long stride;

    Floats* operator[](long panel) const { return data + panel * stride; }
    const Word* words() const { return reinterpret_cast<const Word*>(data); }
    Panels from(long panel) const { return {(*this)[panel], stride}; }
};

template <long PAIRING, long PANELS> __attribute__((noinline)) void multiply_tiles(Matrix m, Panels in, Panels out) {
    const long run = PAIRING == 1 ? 16 : m.steps;  // one long sum would lose precision that float32 results show
    for (long first = 0; first < m.rows; first += TILE_ROWS) {
        const Word* column = m.data + first * m.row_stride;
        const Word* ahead = column + 2 * TILE_ROWS * m.row_stride;
        for (long start = 0; start < m.steps; start += run) {
            Floats sums[PANELS][TILE_ROWS] = {};
            for (long step = start; step < min(start + run, m.steps); step++, column += m.step_stride) {
                if constexpr (PAIRING == 2) prefetch(ahead + step * TILE_ROWS);
                Floats x[PANELS];
                UNROLLED for (long p = 0; p < PANELS; p++) x[p] = in_register(in[p][step]);
                UNROLLED for (long r = 0; r < TILE_ROWS; r++) {
                    Floats operand = Floats(Words{} + uint32_t(column[r * m.row_stride]));
                    UNROLLED for (long p = 0; p < PANELS; p++)
                        sums[p][r] = multiply_add<PAIRING>(sums[p][r], x[p], operand);
                }
            }
            if (PAIRING == 1 && start)
                UNROLLED for (long p = 0; p < PANELS; p++)
                    UNROLLED for (long r = 0; r < TILE_ROWS; r++) sums[p][r] += out[p][first + r];
            UNROLLED for (long p = 0; p < PANELS; p++)
                UNROLLED for (long r = 0; r < TILE_ROWS; r++) out[p][first + r] = sums[p][r];
        }
    }
}

// out[panel][row] is the sum over steps of m[row][step] * in[panel][step]. Rows are rounded up to whole tiles.
template <class T> void multiply(Matrix m, Panels in, long panels, Panels out) {
    if (panels == 1) multiply_tiles<PER_WORD<T>, 1>(m, in, out);
    if (panels == 2) multiply_tiles<PER_WORD<T>, 2>(m, in, out);
    if (panels == 3) multiply_tiles<PER_WORD<T>, 3>(m, in, out);
}

// Up to LANES adjacent rows, and as many that will be wanted next, which are fetched into the cache meanwhile.
template <class T> struct Rows {
    const T *data, *ahead;
    long count, size;
};

template <long VECTORS, bool FETCHES = true, class T>
__attribute__((noinline)) void dot_tiles(const Rows<T>& rows, const T* const* vectors, Panels out) {
    constexpr long STEP = LANES * PER_WORD<T>;
    const long size = rows.size;
    Floats totals[VECTORS][LANES / 4];
    for (long quad = 0; quad < LANES / 4; quad++) {
        Floats sums[VECTORS][4] = {};
        const T* row[4];
        UNROLLED for (long r = 0; r < 4; r++) row[r] = rows.data + min(4 * quad + r, rows.count - 1) * size;
        auto add = [&](long i, long count) __attribute__((always_inline)) {
            Floats x[VECTORS];
            UNROLLED for (long v = 0; v < VECTORS; v++) x[v] = in_register(load_operands(vectors[v] + i, count));
            if constexpr (FETCHES) prefetch<4 * STEP * sizeof(T)>(rows.ahead + 4 * (quad * size + i));
            UNROLLED for (long r = 0; r < 4; r++) {
                Floats operands = in_register(load_operands(row[r] + i, count));
                UNROLLED for (long v = 0; v < VECTORS; v++)
                    sums[v][r] = multiply_add<PER_WORD<T>>(sums[v][r], operands, x[v]);
            }
        };
        for (long i = 0; i + STEP <= size; i += STEP) add(i, STEP);
        if (size % STEP) add(size - size % STEP, size % STEP);
        // Shuffles are cheapest within four lanes, and next between whole fours.
        UNROLLED for (long v = 0; v < VECTORS; v++)
            totals[v][quad] =
                add_pairs<1, 4>(add_pairs<1, 4>(sums[v][0], sums[v][1]), add_pairs<1, 4>(sums[v][2], sums[v][3]));
    }
    for (long v = 0; v < VECTORS; v++) {
        UNROLLED for (long n = LANES / 8; n > 0; n /= 2)
            UNROLLED for (long i = 0; i < n; i++) totals[v][i] = add_pairs<4>(totals[v][2 * i], totals[v][2 * i + 1]);
        *out[v] = totals[v][0];
    }
}

// Lane i of *out[v] is the dot product of vector v with row i, or with the last row if there are fewer.
template <class T> void dot(const Rows<T>& rows, const T* const* vectors, long count, Panels out) {
    long v = 0;
    for (; count - v >= 3 && count - v != 4; v += 3)
        (v ? dot_tiles<3, false, T> : dot_tiles<3, true, T>)(rows, vectors + v, out.from(v));
    for (; count - v >= 2; v += 2) dot_tiles<2>(rows, vectors + v, out.from(v));
    if (v < count) dot_tiles<1>(rows, vectors + v, out.from(v));
}

// Turns up to LANES rows into one panel, which must have room for a whole number of squares.
template <class T> void pack_panel(const T* const* rows, long num_rows, long size, Floats* panel) {
    for (long i = 0; i < size; i += LANES * PER_WORD<T>, panel += LANES) {
        for (long r = 0; r < LANES; r++) panel[r] = r < num_rows ? load_operands(rows[r] + i, size - i) : Floats{};
        transpose(panel);
    }
}
