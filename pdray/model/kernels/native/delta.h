// A layer of the gated delta rule. Its twin in torch_delta.py says what it does, and how a state is laid out.
#pragma once

#include "threads.h"

struct DeltaStep {
    const long *bounds, *positions, *states;
    float* pool;
    long rows, heads, layers, group, key_dim, value_dim, width;
};

constexpr long DELTA_TOKENS = 32;  // pass over some columns of a state while those stay in the first-level cache
constexpr long DELTA_VECTORS = LANES == 16 ? 4 : 2;  // of columns, whose sums must fit in the registers

INLINE Floats silu(Floats x) { return x / (1.f + exp(-x)); }

inline float sum_of_products(const float* a, const float* b, long size) {
    Floats sums{};
    for (long i = 0; i < size; i += LANES) sums += load(a + i, size - i) * load(b + i, size - i);
    return sum_of(sums);
}

inline void normalize(float* x, long size, float length) {
    float scale = length / __builtin_sqrtf(sum_of_products(x, x, size) + 1e-6f);
    for (long i = 0; i < size; i += LANES) store(x + i, load(x + i, size - i) * scale, size - i);
}

template <class T> INLINE void to_floats(const T* source, float* target, long size) {
    for (long i = 0; i < size; i += LANES) store(target + i, load(source + i, size - i), size - i);
}

struct DeltaToken {
    const float *q, *k;
    float overlap, decay, beta;  // the first is q times k
};

// Rows of floats.
struct Strided {
    float* data;
    long stride;
};

// Takes some columns of a state through some tokens, whose `values` become outputs. One pass writes a token into the
// columns and reads them for the next. Between tokens they lie side by side, or they would crowd a few cache sets.
template <long VECTORS>
INLINE void advance(Strided state, long rows, const DeltaToken* tokens, long count, Strided values, long lanes) {
    static thread_local Scratch<Floats> scratch;
    const Strided between{reinterpret_cast<float*>(scratch.take(rows * VECTORS)), VECTORS * LANES};
    Floats by_key[VECTORS] = {}, by_query[VECTORS] = {}, written[VECTORS];
    for (long row = 0; row < rows; row++) {
        prefetch<sizeof(written)>(state.data + row * state.stride + VECTORS * LANES);
        UNROLLED for (long v = 0; v < VECTORS; v++) {
            Floats cells = load(state.data + row * state.stride + v * LANES, lanes);
            by_key[v] = fused(cells, splat(tokens->k[row]), by_key[v]);
            by_query[v] = fused(cells, splat(tokens->q[row]), by_query[v]);
        }
    }
    for (long t = 0; t < count; t++) {
        const DeltaToken token = tokens[t], next = tokens[min(t + 1, count - 1)];
        const Strided source = t ? between : state, target = t + 1 < count ? between : state;
        UNROLLED for (long v = 0; v < VECTORS; v++) {
            float* value = values.data + t * values.stride + v * LANES;
            written[v] = token.beta * (load(value, lanes) - token.decay * by_key[v]);
            store(value, token.decay * by_query[v] + token.overlap * written[v], lanes);
            by_key[v] = by_query[v] = Floats{};
        }
        for (long row = 0; row < rows; row++) {
            const Floats key = splat(token.k[row]), next_key = splat(next.k[row]), next_query = splat(next.q[row]);
            UNROLLED for (long v = 0; v < VECTORS; v++) {
                Floats cells = load(source.data + row * source.stride + v * LANES, lanes);
                cells = fused(key, written[v], cells * token.decay);
                store(target.data + row * target.stride + v * LANES, cells, lanes);
                by_key[v] = fused(cells, next_key, by_key[v]);
                by_query[v] = fused(cells, next_query, by_query[v]);
            }
        }
    }
}

// `x` holds the token's inputs, and then its outputs. `taps` is [tap, channel].
inline void convolve(float* x, const float* taps, float* ring, long position, long kept, long channels) {
    const long oldest = position % kept;
    for (long i = 0; i < channels; i += LANES) {
        long count = channels - i;
        Floats newest = load(x + i, count), sum = newest * load(taps + kept * channels + i, count);
        for (long tap = max(0, kept - position); tap < kept; tap++) {
            long place = oldest + tap - (oldest + tap < kept ? 0 : kept);
            sum += load(ring + place * channels + i, count) * load(taps + tap * channels + i, count);
        }
        store(ring + oldest * channels + i, newest, count);
        store(x + i, silu(sum), count);
    }
}

// A task is one key head of one row.
template <class T>
void delta_rule(const DeltaStep* step, const T* qkvz, const T* ba, const T* all_taps, const float* log_rates,
                const float* dt_bias, const T* norm, T* outputs, long layer, double eps) {
    const long heads = step->heads, group = step->group, dk = step->key_dim, dv = step->value_dim, width = step->width;
    const long values = group * dv, channels = 2 * dk + values, cells = dk * values + (width - 1) * channels;
    const long gates_start = heads * channels, token_size = gates_start + heads * values;
    parallel_for(step->rows * heads, 1, [&](long task, long) {
        const long head = task % heads, first = step->bounds[task / heads], end = step->bounds[task / heads + 1];
        float* matrices = step->pool + ((step->states[first] * heads + head) * step->layers + layer) * cells;
        if (step->positions[first] == 0) std::memset(matrices, 0, dk * values * sizeof(float));

        auto own_channels = [&](const T* all, float* own, long size) {
            to_floats(all + head * dk * size, own, dk * size);
            to_floats(all + (heads + head) * dk * size, own + dk * size, dk * size);
            to_floats(all + (2 * heads * dk + head * values) * size, own + 2 * dk * size, values * size);
        };
        static thread_local Scratch<float> scratch;
        float *taps = scratch.take((width + max(width, DELTA_TOKENS)) * channels), *tile = taps + width * channels;
        own_channels(all_taps, tile, width);
        for (long tap = 0; tap < width; tap++)
            for (long i = 0; i < channels; i++) taps[tap * channels + i] = tile[i * width + tap];

        for (long base = first; base < end; base += DELTA_TOKENS) {
            const long count = min(DELTA_TOKENS, end - base);
            DeltaToken tokens[DELTA_TOKENS];
            for (long t = 0; t < count; t++) {
                float* x = tile + t * channels;
                own_channels(qkvz + (base + t) * token_size, x, 1);
                convolve(x, taps, matrices + dk * values, step->positions[base + t], width - 1, channels);
                normalize(x, dk, 1 / __builtin_sqrtf(dk));
                normalize(x + dk, dk, 1);
                tokens[t] = {x, x + dk, sum_of_products(x, x + dk, dk)};
            }
            for (long member = 0; member < group; member++) {
                const long value_head = head * group + member;
                float *state = matrices + member * dk * dv, *own = tile + 2 * dk + member * dv;
                for (long t = 0; t < count; t++) {
                    const T* b = ba + 2 * (base + t) * heads * group + value_head;
                    float a = load(b + heads * group, 1)[0] + dt_bias[value_head];
                    float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
                    tokens[t].decay = __builtin_expf(-__builtin_expf(log_rates[value_head]) * softplus);
                    tokens[t].beta = 1 / (1 + __builtin_expf(-load(b, 1)[0]));
                }
                long i = 0;
                for (; i + DELTA_VECTORS * LANES <= dv; i += DELTA_VECTORS * LANES)
                    advance<DELTA_VECTORS>({state + i, dv}, dk, tokens, count, {own + i, channels}, LANES);
                for (; i < dv; i += LANES) advance<1>({state + i, dv}, dk, tokens, count, {own + i, channels}, dv - i);

                for (long t = 0; t < count; t++) {
                    const float* result = own + t * channels;
                    const T* gates = qkvz + (base + t) * token_size + gates_start + value_head * dv;
                    T* output = outputs + ((base + t) * heads * group + value_head) * dv;
                    float scale = 1 / __builtin_sqrt(sum_of_products(result, result, dv) / dv + eps);
                    for (long j = 0; j < dv; j += LANES) {
                        Floats normed = load(result + j, dv - j) * scale * load(norm + j, dv - j);
                        store(output + j, normed * silu(load(gates + j, dv - j)), dv - j);
                    }
                }
            }
        }
    });
}
