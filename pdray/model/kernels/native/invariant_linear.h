// A matrix product in which every output is the same dot product, however many tokens and threads there are.
#pragma once

#include "linear.h"

// As `linear`, which turns to panels when it has enough tokens. Those add up in another order.
template <class T, class Out = T>
void invariant_linear(const T* inputs, const T* weight, const T* bias, Out* outputs, long tokens, long features,
                      long size) {
    constexpr long AT_ONCE = 48;
    const long cached = AT_ONCE * max(1, PANEL_CACHE_BYTES / (AT_ONCE * size * sizeof(T)));
    const long ranges = openmp.max_threads() * (tokens > AT_ONCE ? 4 : 1);
    parallel_for(features, ceil_div(features, ranges * LANES) * LANES, [&](long first, long end) {
        for (long base = 0; base < tokens; base += cached)
            for (long feature = first; feature < end; feature += LANES) {
                Rows<T> rows{weight + feature * size, weight + (feature + LANES) * size, end - feature, size};
                for (long token = base; token < min(base + cached, tokens); token += AT_ONCE) {
                    const T* vectors[AT_ONCE];
                    Floats sums[AT_ONCE];
                    long count = min(AT_ONCE, tokens - token);
                    for (long i = 0; i < count; i++) vectors[i] = inputs + (token + i) * size;
                    dot(rows, vectors, count, {sums, 1});
                    for (long i = 0; i < count; i++) {
                        if (bias) sums[i] += load(bias + feature, features - feature);
                        store(outputs + (token + i) * features + feature, sums[i], features - feature);
                    }
                }
            }
    });
}
