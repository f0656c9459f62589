// Paged attention in which a query meets its keys in one way: 64 at a time, from position 0, with a lane for each key.
// Other queries share only the staging of a block, so neither they nor the cut into pieces can change its result.
#pragma once

#include "attention.h"

// A token's pieces run in successive rounds, and each goes on from the state that the one before has left.
struct InvariantStep {
    const Piece* pieces;  // each starts a block
    const long* member_tokens;
    const long* round_starts;  // the pieces of round r are from round_starts[r] to round_starts[r + 1]
    const long *positions, *slots, *page_table;
    float* states;  // [token, head, dim + 2]: the weighted sum of values, the top score and the sum of weights
    long rounds, heads, kv_heads, dim, table_stride, page_stride, head_stride;
};

// A piece's work for one KV head.
template <class T> class InvariantTask {
    static constexpr long BLOCK = 64, VECTORS = BLOCK / LANES;

    const InvariantStep& step;
    const Piece piece;
    const T* head_kv;
    const long* pages;
    const long dim, width, group, first_head, num_queries;

    long token(long q) const { return step.member_tokens[piece.first_member + q / group]; }
    long head(long q) const { return token(q) * step.heads + first_head + q % group; }
    long context(long q) const { return step.positions[token(q)] + 1; }
    const T* key(long k) const { return head_kv + pages[k / PAGE_TOKENS] * step.page_stride + k % PAGE_TOKENS * dim; }

    // Keys become [vector of keys][dimension], and values [vector of dimensions][key]. Both are padded with 0.
    void stage(long first, Panels keys, Panels values) const {
        for (long v = 0, k = first; k < min(first + BLOCK, piece.end_key); v++, k += LANES) {
            const T *rows = key(k), *next = key(min(k + 2 * PAGE_TOKENS, piece.end_key - 1) / LANES * LANES);
            const long count = piece.end_key - k;
            for (long j = 0, i = 0; i < dim; j++, i += LANES) {
                prefetch<LANES * LANES * sizeof(T)>(next + i * LANES);
                prefetch<LANES * LANES * sizeof(T)>(next + i * LANES + PAGE_TOKENS * dim);
                UNROLLED for (long r = 0; r < LANES; r++) {
                    const T* cells = rows + r * dim + i;
                    keys[v][i + r] = r < count ? load(cells, dim - i) : Floats{};
                    values[j][v * LANES + r] = r < count ? load(cells + PAGE_TOKENS * dim, dim - i) : Floats{};
                }
                transpose(keys[v] + i);
            }
        }
    }

    static void multiply_all(Matrix m, Panels in, long panels, Panels out) {
        for (long p = 0; p < panels; p += TILE_PANELS)
            multiply<float>(m, in.from(p), min(TILE_PANELS, panels - p), out.from(p));
    }

    // One step of the online softmax, for a query that sees `seen` of the keys. Returns the factor for earlier sums.
    Floats weigh(Panels scores, long vectors, long seen, Floats* weights, float& top, float& total) const {
        const float scale = 1 / __builtin_sqrt(dim);
        Floats tops = splat(top), sums{};
        for (long v = 0; v < vectors; v++)
            tops = max(tops, weights[v] = select(LANE < int(seen - v * LANES), *scores[v], splat(-INF)));
        const float new_top = max_of(tops);
        for (long v = 0; v < vectors; v++) sums += weights[v] = exp((weights[v] - new_top) * scale);
        Floats fade = exp(splat((top - new_top) * scale));
        top = new_top, total = total * fade[0] + sum_of(sums);
        return fade;
    }

public:
    InvariantTask(const InvariantStep& step, Piece piece, long kv_head, const T* layer_kv)
        : step(step), piece(piece), head_kv(layer_kv + kv_head * step.head_stride),
          pages(step.page_table + step.slots[step.member_tokens[piece.first_member]] * step.table_stride),
          dim(step.dim), width(ceil_div(dim, LANES)), group(step.heads / step.kv_heads), first_head(kv_head * group),
          num_queries((piece.end_member - piece.first_member) * group) {}

    void run(const T* all_queries, T* outputs) const {
        const long padded = width * LANES, padded_queries = ceil_div(num_queries, TILE_ROWS) * TILE_ROWS;
        static thread_local Scratch<Floats> scratch[4];
        static thread_local Scratch<float*> own_states;
        static thread_local Scratch<long> own_contexts;
        Panels queries{scratch[0].take(padded_queries * width), width};
        Panels keys{scratch[1].take(VECTORS * padded), padded}, values{scratch[2].take(width * BLOCK), BLOCK};
        Panels updates{scratch[3].take(width * TILE_ROWS), TILE_ROWS};
        float** states = own_states.take(num_queries);
        long* contexts = own_contexts.take(num_queries);

        std::memset(queries[num_queries], 0, (padded_queries - num_queries) * width * sizeof(Floats));
        for (long q = 0; q < num_queries; q++) {
            const T* query = all_queries + head(q) * dim;
            for (long j = 0, i = 0; i < dim; j++, i += LANES) queries[q][j] = load(query + i, dim - i);
            states[q] = step.states + head(q) * (dim + 2), contexts[q] = context(q);
            if (piece.first_key) continue;
            std::memset(states[q], 0, (dim + 2) * sizeof(float));
            states[q][dim] = -INF;
        }

        for (long first = piece.first_key; first < piece.end_key; first += BLOCK) {
            stage(first, keys, values);
            for (long base = 0; base < num_queries; base += TILE_ROWS) {
                // A key that only a later query sees has the weight 0, which changes no sum.
                const long rows = min(TILE_ROWS, num_queries - base);
                const long count = min(BLOCK, contexts[base + rows - 1] - first), vectors = ceil_div(count, LANES);
                if (count <= 0) continue;
                Floats scores[VECTORS * TILE_ROWS], block[TILE_ROWS * VECTORS], fades[TILE_ROWS];
                Panels weights{block, VECTORS};
                multiply_all({queries.from(base).words(), rows, dim, padded, 1}, keys, vectors, {scores, TILE_ROWS});
                for (long r = 0; r < rows; r++) {
                    float* state = states[base + r];
                    long seen = min(BLOCK, contexts[base + r] - first);
                    fades[r] = weigh({scores + r, TILE_ROWS}, vectors, seen, weights[r], state[dim], state[dim + 1]);
                }
                std::memset(weights[rows], 0, (TILE_ROWS - rows) * VECTORS * sizeof(Floats));
                multiply_all({weights.words(), rows, count, BLOCK, 1}, values, width, updates);
                for (long r = 0; r < rows; r++)
                    for (long j = 0, i = 0; i < dim; j++, i += LANES) {
                        float* sums = states[base + r] + i;
                        store(sums, fused(load(sums, dim - i), fades[r], updates[j][r]), dim - i);
                    }
            }
        }

        for (long q = 0; q < num_queries; q++)
            if (T* output = outputs + head(q) * dim; contexts[q] <= piece.end_key)
                for (long i = 0; i < dim; i += LANES)
                    store(output + i, load(states[q] + i, dim - i) / states[q][dim + 1], dim - i);
    }
};

template <class T> void invariant_attend(const InvariantStep* plan, const T* queries, T* outputs, const T* layer_kv) {
    const InvariantStep& step = *plan;
    for (const long* round = step.round_starts; round < step.round_starts + step.rounds; round++)
        parallel_for((round[1] - round[0]) * step.kv_heads, 1, [&](long task, long) {
            Piece piece = step.pieces[round[0] + task / step.kv_heads];
            InvariantTask<T>(step, piece, task % step.kv_heads, layer_kv).run(queries, outputs);
        });
}
