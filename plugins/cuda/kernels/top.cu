// ArgTopK, as a merge sort whose runs each keep only their first k entries.
#include "prelude.cuh"

// No two of a row are equal, so a sort has one outcome. Padding has an index from n on.
struct alignas(16) Entry {
    u64 key;
    i64 index;

    INLINE bool operator<(const Entry &other) const {
        return key != other.key ? key < other.key : index < other.index;
    }
};

// It rises with the value.
INLINE u64 key_of(W x) {
#ifdef ELEMENT_IS_FLOAT
    u32 bits = __float_as_uint(x == 0 ? 0.0f : x);
    return is_nan(x) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
#else
    return u64(i64(x)) ^ 1ull << 63;
#endif
}

// Stores an entry of a run that `runs` to a row have. The only one is the result.
INLINE void put(const Top &p, i64 row, i64 runs, i64 run, i64 span, i64 place, Entry entry) {
    i64 kept = least(p.k, span);
    if (place >= kept) return;
    if (runs > 1) {
        reinterpret_cast<Entry *>(p.target)[(row * runs + run) * kept + place] = entry;
    } else {
        reinterpret_cast<i64 *>(p.target)[(row / p.inner * p.k + place) * p.inner + row % p.inner] =
            entry.index;
    }
}

// A block sorts 2 * BLOCK entries by a bitonic network, as runs of `span`, a power of two.
KERNEL(sort_runs, Top) {
    __shared__ Entry entries[2 * BLOCK];
    u32 span = p.span;
    auto each_entry = [&](auto visit) {
        for (u32 i = threadIdx.x; i < 2 * BLOCK; i += BLOCK) {
            i64 number = i64(blockIdx.x) * (2 * BLOCK / span) + i / span;
            visit(entries[i], number / p.runs, number % p.runs, i % span);
        }
    };
    each_entry([&](Entry &entry, i64 row, i64 run, u32 place) {
        i64 index = run * span + place;
        u64 key = ~0ull;
        if (row < p.rows && index < p.n) {
            const T *x = reinterpret_cast<const T *>(p.source);
            key = key_of(widen(x[(row / p.inner * p.n + index) * p.inner + row % p.inner]));
            if (p.takes_largest) key = ~key;
        }
        entry = {key, index};
    });
    ROLLED for (u32 size = 2; size <= span; size *= 2) {
        ROLLED for (u32 distance = size / 2; distance; distance /= 2) {
            __syncthreads();
            u32 low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
            // The first step of a merge mirrors, so that every run rises.
            u32 high = low ^ (distance == size / 2 ? size - 1 : distance);
            Entry a = entries[low], b = entries[high];
            if (b < a) entries[low] = b, entries[high] = a;
        }
    }
    __syncthreads();
    each_entry([&](Entry &entry, i64 row, i64 run, u32 place) {
        if (row < p.rows) put(p, row, p.runs, run, span, place, entry);
    });
}

// Makes one run of each MERGED_RUNS. An entry's place there is the number of entries before it.
KERNEL(merge_runs, Top) {
    i64 kept = least(p.k, p.span);
    EACH_ITEM(p.rows * p.runs * kept) {
        i64 own = item / kept % p.runs, row = item / kept / p.runs, place = item % kept;
        auto length_of = [&](i64 run) { return least(kept, p.n - run * p.span); };
        if (place >= length_of(own)) continue;
        const Entry *runs = reinterpret_cast<const Entry *>(p.source) + row * p.runs * kept;
        Entry entry = runs[own * kept + place];
        i64 first = own / MERGED_RUNS * MERGED_RUNS, end = least(first + MERGED_RUNS, p.runs);
        for (i64 run = first; run < end && place < p.k; run++) {
            i64 low = 0, high = run == own ? 0 : length_of(run);
            while (low < high) {
                i64 middle = (low + high) / 2;
                if (runs[run * kept + middle] < entry) low = middle + 1;
                else high = middle;
            }
            place += low;
        }
        put(p, row, (p.runs + MERGED_RUNS - 1) / MERGED_RUNS, own / MERGED_RUNS,
            p.span * MERGED_RUNS, place, entry);
    }
}
