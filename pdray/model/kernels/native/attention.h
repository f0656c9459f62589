// Paged attention that reads the pool in place, one piece at a time. native_attention.py cuts a step into pieces.
#pragma once

#include "products.h"
#include "threads.h"

// Some tokens, its members, attending to a range of cached tokens that starts a page and is the same for all.
// No member sees fewer of them than the one before.
struct Piece {
    long first_member, end_member, first_key, end_key;
};

struct Step {
    const Piece* pieces;
    const long* member_tokens;
    const long* members_by_token;  // those of token t are from token_starts[t] to token_starts[t + 1]
    const long* token_starts;
    const long *positions, *slots, *page_table;
    float* partials;  // [member, head, dim + 2]: the weighted sum of values, the top score and the sum of weights
    long num_pieces, tokens, heads, kv_heads, dim, table_stride, page_stride, head_stride;

    float scale() const { return 1 / __builtin_sqrt(dim); }
    float* partial(long member, long head) const { return partials + (member * heads + head) * (dim + 2); }
};

// A piece's work for one KV head. Its queries are those of each member's heads that read this KV head.
template <class T> class Task {
    static constexpr long BLOCK = 64;  // keys that panels take at once

    const Step& step;
    const Piece piece;
    const T *all_queries, *head_kv;
    const long* pages;
    const long dim, group, first_head, num_queries;

    long member(long q) const { return piece.first_member + q / group; }
    long token(long q) const { return step.member_tokens[member(q)]; }
    long visible(long q) const { return min(step.positions[token(q)] + 1, piece.end_key); }
    const T* query(long q) const { return all_queries + (token(q) * step.heads + first_head + q % group) * dim; }
    float* partial(long q) const { return step.partial(member(q), first_head + q % group); }
    const T* key(long k) const { return head_kv + pages[k / PAGE_TOKENS] * step.page_stride + k % PAGE_TOKENS * dim; }
    const T* value(long k) const { return key(k) + PAGE_TOKENS * dim; }

    // For a few queries: lanes run along a head's dimensions, and the speed is that of memory.
    void attend_by_rows() const {
        const long first = piece.first_key, end = piece.end_key, vectors = ceil_div(end - first, LANES);
        static thread_local Scratch<Floats> scratch;
        Panels scores{scratch.take(num_queries * vectors), vectors};
        const T* queries[LANES];
        float* partials[LANES];
        for (long q = 0; q < num_queries; q++) queries[q] = query(q), partials[q] = partial(q);

        // What is read two pages after key k: the keys come first, and then the values.
        auto ahead = [&](long k) {
            k += 2 * PAGE_TOKENS;
            return k < end ? key(k) : value(min(max(first, k - vectors * LANES), end - 1));
        };
        for (long v = 0, k = first; k < end; v++, k += LANES)
            dot<T>({key(k), ahead(k), end - k, dim}, queries, num_queries, {scores.data + v, vectors});

        for (long q = 0; q < num_queries; q++) {
            Floats tops = splat(-INF), sums{}, *row = scores[q];
            for (long v = 0, seen = visible(q) - first; v < vectors; v++, seen -= LANES)
                tops = max(tops, row[v] = select(LANE < int(seen), row[v], splat(-INF)));
            float top = max_of(tops), scale = step.scale();
            for (long v = 0; v < vectors; v++) sums += row[v] = exp((row[v] - top) * scale);
            std::memset(partials[q], 0, dim * sizeof(float));
            partials[q][dim] = top, partials[q][dim + 1] = sum_of(sums);
        }

        for (long v = 0, k = first; k < end; v++, k += LANES) {
            const T *rows = value(k), *next = ahead(k + vectors * LANES);
            for (long i = 0, count = end - k; i < dim; i += LANES) {
                Floats values[LANES];
                prefetch<LANES * LANES * sizeof(T)>(next + i * LANES);
                if (count >= LANES && i + LANES <= dim)
                    UNROLLED for (long r = 0; r < LANES; r++) values[r] = load(rows + r * dim + i, LANES);
                else
                    for (long r = 0; r < LANES; r++)
                        values[r] = r < count ? load(rows + r * dim + i, dim - i) : Floats{};
                for (long q = 0; q < num_queries; q++) {
                    Floats sums[2] = {};
                    UNROLLED for (long r = 0; r < LANES; r++) sums[r % 2] += values[r] * scores[q][v][r];
                    store(partials[q] + i, load(partials[q] + i, dim - i) + (sums[0] + sums[1]), dim - i);
                }
            }
        }
    }

    // Copies a block's keys and values as operands, padded with 0. Paired values come from neighbouring tokens.
    void stage(long first, Panels keys, Panels values) const {
        for (long r = 0; r < BLOCK; r++) {
            bool cached = first + r < piece.end_key;
            const T *k = key(cached ? first + r : first), *v = k + PAGE_TOKENS * dim;
            const T* next = key(min(first + r + PAGE_TOKENS, piece.end_key - 1));
            for (long i = 0; i < dim; i += 64 / sizeof(T)) {
                prefetch(next + i);
                prefetch(next + PAGE_TOKENS * dim + i);
            }
            for (long j = 0, i = 0; i < dim; j++, i += LANES * PER_WORD<T>)
                keys[r][j] = cached ? load_operands(k + i, dim - i) : Floats{};
            for (long j = 0, i = 0; i < dim; j++, i += LANES) {
                Floats x = cached ? load(v + i, dim - i) : Floats{}, &word = values[r / PER_WORD<T>][j];
                word = r % PER_WORD<T> ? Floats(Words(word) >> 16 | Words(x)) : x;
            }
        }
    }

    // One step of the online softmax: turns scores into operands in place, and returns the factor for earlier sums.
    Floats weigh(Floats* scores, long count, Ints seen, Floats& top, Floats& total) const {
        const float scale = step.scale();
        Floats new_top = top, sum{};
        for (long r = max(0, seen[0]); r < count; r++) scores[r] = select(seen > int(r), scores[r], splat(-INF));
        for (long r = 0; r < count; r += 2) new_top = max(new_top, max(scores[r], scores[r + 1]));
        for (long r = 0; r < count; r += 2) {
            Floats a = scores[r] - new_top, b = scores[r + 1] - new_top;
            if constexpr (PER_WORD<T> == 2) {
                a = rough_exp2(a * (scale * LOG2_E)), b = rough_exp2(b * (scale * LOG2_E));
                scores[r / 2] = Floats((Words(a) + 0x8000) >> 16 | ((Words(b) + 0x8000) & 0xffff0000));
            } else {
                scores[r] = a = exp(a * scale), scores[r + 1] = b = exp(b * scale);
            }
            sum += a + b;
        }
        Floats fade = exp((top - new_top) * scale);
        top = new_top, total = total * fade + sum;
        return fade;
    }

    // For many queries: each has a lane, and both products are matrix products.
    void attend_by_panels() const {
        const long panels = ceil_div(num_queries, LANES), width = ceil_div(dim, LANES), padded = width * LANES;
        const long key_width = ceil_div(dim, LANES * PER_WORD<T>);
        static thread_local Scratch<Floats> scratch[5];
        Panels queries{scratch[0].take(panels * padded), padded};
        Panels updates{scratch[1].take(TILE_PANELS * padded), padded};
        Panels keys{scratch[2].take(BLOCK * key_width), key_width}, values{scratch[3].take(BLOCK * width), width};
        Panels states{scratch[4].take(panels * (padded + 3)), padded + 3};
        const long TOP = padded, TOTAL = padded + 1, VISIBLE = padded + 2;  // after the weighted sum of values

        for (long p = 0; p < panels; p++) {
            const T* rows[LANES];
            Ints limits{};
            for (long lane = 0; lane < LANES; lane++) {
                long q = min(p * LANES + lane, num_queries - 1);
                rows[lane] = query(q), limits[lane] = visible(q);
            }
            pack_panel(rows, LANES, dim, queries[p]);
            std::memset(states[p], 0, states.stride * sizeof(Floats));
            states[p][TOP] = splat(-INF), states[p][VISIBLE] = Floats(limits);
        }

        for (long first = piece.first_key; first < piece.end_key; first += BLOCK) {
            stage(first, keys, values);
            for (long base = 0; base < panels; base += TILE_PANELS) {
                long n = min(TILE_PANELS, panels - base);
                long count = min(BLOCK, Ints(states[base + n - 1][VISIBLE])[LANES - 1] - first);
                if (count <= 0) continue;
                count += count % 2;
                Floats block[TILE_PANELS * BLOCK], fades[TILE_PANELS];
                Panels scores{block, BLOCK};
                Matrix by_key{keys.words(), count, ceil_div(dim, PER_WORD<T>), key_width * LANES, 1};
                Matrix by_dimension{values.words(), dim, count / PER_WORD<T>, 1, padded};
                multiply<T>(by_key, queries.from(base), n, scores);
                for (long p = 0; p < n; p++) {
                    Floats* state = states[base + p];
                    fades[p] = weigh(scores[p], count, Ints(state[VISIBLE]) - int(first), state[TOP], state[TOTAL]);
                }
                multiply<T>(by_dimension, scores, n, updates);
                for (long p = 0; p < n; p++)
                    for (long i = 0; i < dim; i++) states[base + p][i] = states[base + p][i] * fades[p] + updates[p][i];
            }
        }

        for (long p = 0; p < panels; p++) {
            for (long i = 0; i < dim; i += LANES) transpose(states[p] + i);
            for (long lane = 0; lane < min(LANES, num_queries - p * LANES); lane++) {
                float* out = partial(p * LANES + lane);
                for (long i = 0; i < dim; i += LANES) store(out + i, states[p][i + lane], dim - i);
                out[dim] = states[p][TOP][lane], out[dim + 1] = states[p][TOTAL][lane];
            }
        }
    }

public:
    Task(const Step& step, Piece piece, long kv_head, const T* queries, const T* layer_kv)
        : step(step), piece(piece), all_queries(queries), head_kv(layer_kv + kv_head * step.head_stride),
          pages(step.page_table + step.slots[step.member_tokens[piece.first_member]] * step.table_stride),
          dim(step.dim), group(step.heads / step.kv_heads), first_head(kv_head * group),
          num_queries((piece.end_member - piece.first_member) * group) {}

    void run() const { num_queries <= LANES / 2 ? attend_by_rows() : attend_by_panels(); }
};

// Joins what a token's pieces found for one head.
template <class T> void merge(const Step& step, long token, long head, T* output) {
    const long *members = step.members_by_token + step.token_starts[token], dim = step.dim;
    const long count = step.token_starts[token + 1] - step.token_starts[token];
    float top = -INF, total = 0;
    for (long m = 0; m < count; m++) {
        float own = step.partial(members[m], head)[dim];
        top = own > top ? own : top;
    }
    for (long m = 0; m < count; m++) {
        float* partial = step.partial(members[m], head);
        partial[dim] = partial[dim] == top ? 1 : exp(splat((partial[dim] - top) * step.scale()))[0];
        total += partial[dim] * partial[dim + 1];
    }
    for (long i = 0; i < dim; i += LANES) {
        Floats sum{};
        for (long m = 0; m < count; m++) {
            const float* partial = step.partial(members[m], head);
            sum += load(partial + i, dim - i) * partial[dim];
        }
        store(output + i, sum / total, dim - i);
    }
}

template <class T> void attend(const Step* plan, const T* queries, T* outputs, const T* layer_kv) {
    const Step& step = *plan;
    parallel_for(step.num_pieces * step.kv_heads, 1, [&](long task, long) {
        Task<T>(step, step.pieces[task / step.kv_heads], task % step.kv_heads, queries, layer_kv).run();
    });
    parallel_for(step.tokens, 16, [&](long first, long end) {
        for (long token = first; token < end; token++)
            for (long head = 0; head < step.heads; head++)
                merge(step, token, head, outputs + (token * step.heads + head) * step.dim);
    });
}
