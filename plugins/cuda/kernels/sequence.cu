// Ops that work through an axis in order.
#include "lanes.cuh"

// Each element comes from its index, so that rounding errors do not add up.
KERNEL(Range, Range) {
#ifdef ELEMENT_IS_FLOAT
    W start = __uint_as_float(u32(p.start)), delta = __uint_as_float(u32(p.delta));
#else
    W start = W(p.start), delta = W(p.delta);
#endif
    EACH_ITEM(p.items) {
        reinterpret_cast<T *>(p.y)[item] = narrow<T>(plus(start, times(W(item), delta)));
    }
}

INLINE W combine(W a, W b, u32 how) {
    return how == COMBINE_ADD   ? plus(a, b)
           : how == COMBINE_MUL ? times(a, b)
           : how == COMBINE_MAX ? greatest(a, b)
                                : least(a, b);
}

// A running sum or product along n of [outer, n, inner]. A row's threads take a stretch at a time.
KERNEL(scan, Scan) {
    i64 row = group_of(p.lanes), outer = row / p.inner;
    // A warp that shuffles has one row, so it leaves as a whole.
    if (row >= p.rows) return;
    i64 origin = outer * p.n * p.inner + (row - outer * p.inner);
    u32 lane = lane_of(p.lanes), how = p.combination;
    W identity = how == COMBINE_MUL, carried = identity;
    for (i64 first = 0; first < p.n; first += p.lanes) {
        i64 step = first + lane, at = origin + (p.reverse ? p.n - 1 - step : step) * p.inner;
        W own = step < p.n ? widen(reinterpret_cast<const T *>(p.x)[at]) : identity;
        W before = carried, total = own;
        for (u32 distance = 1; distance < p.lanes; distance *= 2) {
            W other = exchange(total, distance);
            if (lane & distance) before = combine(before, other, how);
            total = combine(total, other, how);
        }
        if (step < p.n)
            reinterpret_cast<T *>(p.y)[at] =
                narrow<T>(p.exclusive ? before : combine(before, own, how));
        carried = combine(carried, total, how);
    }
}

// A scatter that combines. Each target belongs to one thread, which applies its updates in order,
// so the result is the same in every run. `parts` is a power of two.
KERNEL(accumulate, Indexed) {
    i64 columns = p.items / p.count;
    EACH_ITEM(columns * p.parts) {
        i64 part = item / columns, outer = item % columns / p.inner, column = item % p.inner;
        T *whole = reinterpret_cast<T *>(p.whole) + outer * p.n * p.inner + column;
        const T *updates =
            reinterpret_cast<const T *>(p.picked) + outer * p.count * p.inner + column;
        for (i64 i = 0; i < p.count; i++) {
            i64 index = reinterpret_cast<const i64 *>(p.indices)[i];
            if (!resolve(index, p.n, p.fault) || (index & (p.parts - 1)) != part) continue;
            T &target = whole[index * p.inner];
            target = narrow<T>(combine(widen(target), widen(updates[i * p.inner]), p.combination));
        }
    }
}
