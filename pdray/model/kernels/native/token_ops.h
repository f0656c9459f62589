// The operations on single tokens. Their twins in torch_ops.py say what each does.
#pragma once

#include "threads.h"

constexpr long ELEMENTS_PER_TASK = 1 << 14;  // fewer are done before another thread could start

template <class Body> void for_each_token(long tokens, long size, const Body& body) {
    parallel_for(tokens, ceil_div(ELEMENTS_PER_TASK, size), [&](long first, long end) {
        for (long token = first; token < end; token++) body(token);
    });
}

// Totals in float64, because the square of one outlier can swamp all the others.
template <class T> void rms_norm(const T* row, const T* weight, T* normed, long size, double eps, float offset) {
    Doubles squares{};
    for (long first = 0; first < size; first += 8 * LANES) {
        Floats some{};
        for (long i = first; i < min(size, first + 8 * LANES); i += LANES) {
            Floats x = load(row + i, size - i);
            some += x * x;
        }
        squares += __builtin_convertvector(some, Doubles);
    }
    double total = 0;
    for (long lane = 0; lane < LANES; lane++) total += squares[lane];
    float scale = 1 / __builtin_sqrt(total / size + eps);
    for (long i = 0; i < size; i += LANES)
        store(normed + i, load(row + i, size - i) * scale * (load(weight + i, size - i) + offset), size - i);
}

template <class T>
void add_rms_norm(const T* update, const T* residual, const T* weight, T* normed, T* sum, long tokens, long size,
                  double eps, double offset) {
    for_each_token(tokens, size, [&](long token) {
        long start = token * size, end = start + size;
        for (long i = start; i < end; i += LANES)
            store(sum + i, load(update + i, end - i) + load(residual + i, end - i), end - i);
        rms_norm(sum + start, weight, normed + start, size, eps, offset);
    });
}

template <class T> void silu_mul(const T* gate_up, T* outputs, long tokens, long size) {
    for_each_token(tokens, size, [&](long token) {
        const T *gates = gate_up + 2 * token * size, *ups = gates + size;
        for (long i = 0; i < size; i += LANES) {
            Floats gate = load(gates + i, size - i);
            store(outputs + token * size + i, gate / (1.f + exp(-gate)) * load(ups + i, size - i), size - i);
        }
    });
}

template <class T> void rotate(const T* head, const T* cos, const T* sin, T* rotated, long half) {
    for (long i = 0, j = half; i < half; i += LANES, j += LANES) {
        long count = half - i;
        Floats low = load(head + i, count), high = load(head + j, count);
        store(rotated + i, low * load(cos + i, count) + high * load(sin + i, count), count);
        store(rotated + j, high * load(cos + j, count) + low * load(sin + j, count), count);
    }
}

// The norms' weights may be null.
template <class T>
void rotate_and_store(T* qkv, T* queries, const T* cos, const T* sin, const long* pages, const long* offsets,
                      const T* query_norm, const T* key_norm, T* layer_kv, long page_stride, long head_stride,
                      long tokens, long heads, long kv_heads, long dim, long rotary, double eps, double offset) {
    long size = (heads + 2 * kv_heads) * dim;
    for_each_token(tokens, size, [&](long token) {
        T* cell = layer_kv + pages[token] * page_stride + offsets[token] * dim;
        for (long h = 0; h < heads + kv_heads; h++) {
            T* head = qkv + token * size + h * dim;
            T* target = h < heads ? queries + (token * heads + h) * dim : cell + (h - heads) * head_stride;
            if (query_norm) rms_norm(head, h < heads ? query_norm : key_norm, head, dim, eps, offset);
            rotate(head, cos + token * rotary, sin + token * rotary, target, rotary / 2);
            std::memcpy(target + rotary, head + rotary, (dim - rotary) * sizeof(T));
            if (h >= heads) std::memcpy(target + PAGE_TOKENS * dim, head + kv_heads * dim, dim * sizeof(T));
        }
    });
}
