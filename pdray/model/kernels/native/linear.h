// A matrix product that rearranges its inputs, so that the weights can stay as they are.
#pragma once

#include "products.h"
#include "threads.h"

constexpr long PANEL_CACHE_BYTES = 384 << 10;  // inputs that stay in the second-level cache while weights pass

// `inputs` is [token, size] and `weight` is [feature, size]. `bias` may be null.
template <class T, class Out = T>
void linear(const T* inputs, const T* weight, const T* bias, Out* outputs, long tokens, long features, long size) {
    // Panels are multiplied by whole words of weights, so those that have to be widened take dot products.
    bool fills_words = PER_WORD<T> * sizeof(T) == sizeof(Word) && size % PER_WORD<T> == 0;
    // A panel costs the same however few of its lanes are used, so a few last tokens take dot products instead.
    long num_panels = fills_words ? (tokens + LANES / 2 - 1) / LANES : 0;
    long words = size / PER_WORD<T>, stride = ceil_div(size, PER_WORD<T> * LANES) * LANES;
    static thread_local Scratch<Floats> scratch;
    Panels panels{scratch.take(num_panels * stride), stride};
    parallel_for(num_panels, 4, [&](long first, long end) {
        for (long p = first; p < end; p++) {
            const T* rows[LANES];
            long count = min(LANES, tokens - p * LANES);
            for (long r = 0; r < count; r++) rows[r] = inputs + (p * LANES + r) * size;
            pack_panel(rows, count, size, panels[p]);
        }
    });

    auto finish = [=](long token, long feature, Floats sums) __attribute__((always_inline)) {
        if (bias) sums += load(bias + feature, features - feature);
        store(outputs + token * features + feature, sums, features - feature);
    };
    long cached = TILE_PANELS * max(1, PANEL_CACHE_BYTES / (TILE_PANELS * stride * sizeof(Floats)));
    long ranges = openmp.max_threads() * (num_panels > TILE_PANELS ? 4 : 1);
    parallel_for(features, ceil_div(features, ranges * LANES) * LANES, [&](long first, long end) {
        long whole_end = end - end % LANES;
        for (long base = 0; base < num_panels; base += cached)
            for (long feature = first; feature < whole_end; feature += LANES)
                for (long p = base; p < min(base + cached, num_panels); p += TILE_PANELS) {
                    Floats sums[TILE_PANELS * LANES];
                    long count = min(TILE_PANELS, num_panels - p);
                    Matrix rows{reinterpret_cast<const Word*>(weight + feature * size), LANES, words, words, 1};
                    long first_token = p * LANES, end_token = min((p + count) * LANES, tokens);
                    for (long token = first_token; token < end_token; token++)
                        prefetch(outputs + token * features + feature);
                    multiply<T>(rows, panels.from(p), count, {sums, LANES});
                    for (long i = 0; i < count; i++) transpose(sums + i * LANES);
                    for (long token = first_token; token < end_token; token++)
                        finish(token, feature, sums[token - first_token]);
                }
        for (long feature = first; feature < end; feature += LANES) {
            Rows<T> rows{weight + feature * size, weight + (feature + LANES) * size, end - feature, size};
            for (long token = feature < whole_end ? num_panels * LANES : 0; token < tokens; token += LANES) {
                const T* vectors[LANES];
                Floats sums[LANES];
                long count = min(LANES, tokens - token);
                for (long i = 0; i < count; i++) vectors[i] = inputs + (token + i) * size;
                dot(rows, vectors, count, {sums, 1});
                for (long i = 0; i < count; i++) finish(token + i, feature, sums[i]);
            }
        }
    });
}
