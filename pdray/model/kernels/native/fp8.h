// Products with weights in FP8 blocks, which are expanded as they are used.
#pragma once

#include "threads.h"

constexpr long BLOCK = 128;
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef int16_t SignedShorts __attribute__((vector_size(2 * LANES)));

// As `Fp8Matrix` in fp8.py.
struct Fp8Matrix {
    const int8_t* values;
    const float* scales;
    const int32_t* block_rows;
    long rows, columns, scale_stride, first_column;

    // With the factor that `load_fp8` leaves out.
    float scale(long row, long column) const {
        return 256 * scales[block_rows[row] * scale_stride + (first_column + column) / BLOCK];
    }
    long block_end(long column) const { return min(columns, column + BLOCK - (first_column + column) % BLOCK); }
};

// An e4m3 number's bits, moved into the fields of a float16, give exactly 1/256 of it, even if it is subnormal.
INLINE Floats load_fp8(const int8_t* source, long count) {
    Bytes bytes = read<Bytes>(source, count);
#if defined(__AVX2__) && defined(__F16C__) && !defined(__clang__)
    Shorts wide;  // GCC would convert each half by itself
    Floats floats;
    asm("vpmovsxbw %1, %0" : "=x"(wide) : "xm"(bytes));
    asm("vcvtph2ps %1, %0" : "=v"(floats) : "x"(wide << 7 & 0xbf80));
    return floats;
#else
    Shorts halves = Shorts(__builtin_convertvector(bytes, SignedShorts)) << 7 & 0xbf80;
    return load(reinterpret_cast<const Float16*>(&halves), LANES);
#endif
}

// Calls `body(column, count)` for each vector from `first` to `end`. The count of a whole one is a constant.
template <class Body> INLINE void for_vectors(long first, long end, const Body& body) {
    for (; first + LANES <= end; first += LANES) body(first, LANES);
    if (first < end) body(first, end - first);
}

template <class T>
void expand_fp8(const int8_t* values, const float* scales, const int32_t* block_rows, T* outputs, long rows,
                long columns, long scale_stride, long first_column) {
    const Fp8Matrix m{values, scales, block_rows, rows, columns, scale_stride, first_column};
    parallel_for(rows, 32, [=](long first, long end) {
        for (long row = first; row < end; row++)
            for (long start = 0; start < columns; start = m.block_end(start)) {
                float scale = m.scale(row, start);
                for_vectors(start, m.block_end(start), [=](long column, long count) __attribute__((always_inline)) {
                    long cell = row * columns + column;
                    store(outputs + cell, load_fp8(values + cell, count) * scale, count);
                });
            }
    });
}

constexpr long FP8_ROWS = 4, FP8_TOKENS = LANES == 16 ? 4 : 2;  // their sums fill half of the vector registers

// Rows past the last repeat it.
template <long TOKENS>
__attribute__((noinline)) void dot_fp8(const Fp8Matrix& m, long first_row, const float* inputs, Floats* totals) {
    const long size = m.columns;
    Floats sums[TOKENS][FP8_ROWS] = {};
    for (long start = 0; start < size; start = m.block_end(start)) {
        const int8_t* rows[FP8_ROWS];
        float scales[FP8_ROWS];
        UNROLLED for (long r = 0; r < FP8_ROWS; r++) {
            long row = min(first_row + r, m.rows - 1);
            rows[r] = m.values + row * size, scales[r] = m.scale(row, start);
        }
        prefetch<FP8_ROWS * BLOCK>(rows[0] + FP8_ROWS * (size + start));
        for_vectors(start, m.block_end(start), [&](long column, long count) __attribute__((always_inline)) {
            UNROLLED for (long r = 0; r < FP8_ROWS; r++) {
                Floats weights = load_fp8(rows[r] + column, count) * scales[r];
                UNROLLED for (long t = 0; t < TOKENS; t++)
                    sums[t][r] = fused(weights, load(inputs + t * size + column, count), sums[t][r]);
            }
        });
    }
    UNROLLED for (long t = 0; t < TOKENS; t++) {
        Floats total = add_pairs(add_pairs(sums[t][0], sums[t][1]), add_pairs(sums[t][2], sums[t][3]));
        UNROLLED for (long n = LANES; n > FP8_ROWS; n /= 2) total = add_pairs(total, total);
        totals[t] = total;
    }
}

// For a few tokens, since each few expand the weights anew. `inputs` is [token, column], and `bias` may be null.
template <class T>
void linear_fp8(const T* inputs, const T* bias, const int8_t* values, const float* scales, const int32_t* block_rows,
                T* outputs, long rows, long columns, long scale_stride, long first_column, long tokens) {
    const Fp8Matrix m{values, scales, block_rows, rows, columns, scale_stride, first_column};
    static thread_local Scratch<Floats> scratch;
    float* wide = reinterpret_cast<float*>(scratch.take(ceil_div(tokens * columns, LANES)));
    for_vectors(0, tokens * columns, [=](long i, long count) { store(wide + i, load(inputs + i, count), count); });

    parallel_for(rows, ceil_div(rows, openmp.max_threads() * LANES) * LANES, [&](long first, long end) {
        for (long row = first; row < end; row += FP8_ROWS)
            for (long token = 0, count; token < tokens; token += count) {
                Floats totals[FP8_TOKENS];
                count = tokens - token >= FP8_TOKENS ? FP8_TOKENS : min(tokens - token, 2);
                auto dot = count == 1 ? dot_fp8<1> : count == 2 ? dot_fp8<2> : dot_fp8<FP8_TOKENS>;
                dot(m, row, wide + token * columns, totals);
                for (long t = 0, width = min(FP8_ROWS, end - row); t < count; t++) {
                    if (bias) totals[t] += load(bias + row, width);
                    store(outputs + (token + t) * rows + row, totals[t], width);
                }
            }
    });
}
