// Reductions of [outer, n, inner] along n. A group of threads reduces one part of one output's
// elements. With several parts it stores a partial result, and a second launch reduces those.
#include "lanes.cuh"

// What the reductions to a value have in common.
struct ToValue {
    using Total = W;
    using Result = T;
    static INLINE W lift(W x, i64) { return x; }
    static INLINE T finish(W total, const Reduce &) { return narrow<T>(total); }
};

#define TO_VALUE(Name, identity, function)                                                         \
    struct Name : ToValue {                                                                        \
        static INLINE W start() { return identity; }                                               \
        static INLINE W combine(W a, W b, const Reduce &) { return function(a, b); }               \
    };

TO_VALUE(Sum, 0, plus)
TO_VALUE(Product, 1, times)
TO_VALUE(Greatest, lowest(), greatest)
TO_VALUE(Least, highest(), least)

struct Mean : Sum {
    static INLINE T finish(W total, const Reduce &p) { return narrow<T>(total / W(p.terms)); }
};

// An element and where it is. The index is -1 until there is one.
struct Candidate {
    W value;
    i64 index;
};
static_assert(sizeof(Candidate) <= PARTIAL_BYTES, "the launcher's scratch holds a partial result");

INLINE Candidate exchange(Candidate mine, u32 distance) {
    W value = exchange(mine.value, distance);
    return {value, exchange(mine.index, distance)};
}

template <bool GREATEST> struct Position {
    using Total = Candidate;
    using Result = i64;
    static INLINE Candidate start() { return {0, -1}; }
    static INLINE Candidate lift(W x, i64 index) { return {x, index}; }
    static INLINE i64 finish(Candidate best, const Reduce &) { return best.index; }

    // NaN beats every number, as in NumPy.
    static INLINE bool beats(W a, W b) {
        return (GREATEST ? a > b : a < b) || (is_nan(a) && !is_nan(b));
    }

    static INLINE Candidate combine(Candidate a, Candidate b, const Reduce &p) {
        if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
        if (beats(a.value, b.value)) return a;
        if (beats(b.value, a.value)) return b;
        return (a.index > b.index) == bool(p.prefer_last) ? a : b;
    }
};

template <class R> INLINE void reduce(const Reduce &p) {
    using Total = typename R::Total;
    i64 group = group_of(p.lanes), part = group / p.outputs, output = group - part * p.outputs;
    i64 outer = output / p.inner, origin = outer * p.n * p.inner + (output - outer * p.inner);
    i64 begin = part * p.span, end = part < p.parts ? least(begin + p.span, p.n) : 0;
    u32 lane = lane_of(p.lanes);
    Total total = R::start();
    if (p.source == SOURCE_PACKS) {
        const T *x = reinterpret_cast<const T *>(p.x) + origin;
        for (i64 i = begin + lane * PACK; i < end; i += p.lanes * PACK) {
            auto pack = *reinterpret_cast<const Pack<T, PACK> *>(x + i);
            UNROLL for (int j = 0; j < PACK; j++) total =
                R::combine(total, R::lift(widen(pack.at[j]), i + j), p);
        }
    } else if (p.source == SOURCE_ELEMENTS) {
        const T *x = reinterpret_cast<const T *>(p.x) + origin;
        for (i64 i = begin + lane; i < end; i += p.lanes)
            total = R::combine(total, R::lift(widen(x[i * p.inner]), i), p);
    } else {
        const Total *x = reinterpret_cast<const Total *>(p.x) + origin;
        ROLLED for (i64 i = begin + lane; i < end; i += p.lanes) total = R::combine(total, x[i], p);
    }
    total = across(total, p.lanes, [&](Total a, Total b) { return R::combine(a, b, p); });
    if (lane != 0 || part >= p.parts) return;
    if (p.parts > 1) {
        reinterpret_cast<Total *>(p.y)[output * p.parts + part] = total;
    } else {
        reinterpret_cast<typename R::Result *>(p.y)[output] = R::finish(total, p);
    }
}

KERNEL(ReduceSum, Reduce) { reduce<Sum>(p); }
KERNEL(ReduceProd, Reduce) { reduce<Product>(p); }
KERNEL(ReduceMax, Reduce) { reduce<Greatest>(p); }
KERNEL(ReduceMin, Reduce) { reduce<Least>(p); }
KERNEL(ArgMax, Reduce) { reduce<Position<true>>(p); }
KERNEL(ArgMin, Reduce) { reduce<Position<false>>(p); }
#ifdef ELEMENT_IS_FLOAT
KERNEL(ReduceMean, Reduce) { reduce<Mean>(p); }
#endif
