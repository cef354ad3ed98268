// The steps of attention between its two products, for any card, dtype and shape.
#include "attention.cuh"
#include "lanes.cuh"

// Turns float32 products, [batches, heads, queries, keys], into weights of that shape. In float32
// both may be the same memory.
KERNEL(weigh, Weigh) {
    const Attention &a = p.attention;
    i64 number = group_of(p.lanes), row = least(number, p.rows - 1);
    i64 query = p.first_query + row % p.queries, head = p.first_head + row / p.queries % p.heads;
    i64 batch = p.first_batch + row / p.queries / p.heads;
    Sequence sequence(a, batch);
    Terms terms(a, batch, head, query);
    float *scores = reinterpret_cast<float *>(p.products) + row * a.keys;
    // A group past the last row still has to take part in the block's sums.
    i64 lane = lane_of(p.lanes), end = number < p.rows ? a.keys : 0;

    float top = LOWEST_FINITE, total = 0;
    for (i64 key = lane; key < end; key += p.lanes) {
        bool is_seen =
            key < sequence.length && key >= query + sequence.first && key <= query + sequence.last;
        float score = is_seen ? terms.of(a, key).score(a, scores[key]) : -infinity();
        // fmaxf drops a NaN, which then spoils the total instead.
        scores[key] = score, top = fmaxf(top, score);
    }
    top = across(top, p.lanes, [](float x, float y) { return fmaxf(x, y); });
    for (i64 key = lane; key < end; key += p.lanes) total += scores[key] = expf(scores[key] - top);
    Share share(a, head, top, across(total, p.lanes, [](float x, float y) { return x + y; }));
    T *weights = reinterpret_cast<T *>(p.weights) + row * a.keys;
    for (i64 key = lane; key < end; key += p.lanes) weights[key] = narrow<T>(share.of(scores[key]));
}

// In a copy of V, [batch, heads, keys, width] at `weights`, zeroes the keys past each length.
// `queries` is the width.
KERNEL(clear_unused, Weigh) {
    EACH_ITEM(p.rows * p.queries) {
        i64 row = item / p.queries, keys = p.attention.keys;
        if (row % keys >= Sequence(p.attention, p.first_batch + row / keys / p.heads).length)
            reinterpret_cast<T *>(p.weights)[item] = {};
    }
}
