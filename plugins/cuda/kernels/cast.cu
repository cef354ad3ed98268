// Conversions between dtypes. Each rounds once; integers wrap, and floats truncate.
#include "map.cuh"

#define FLOAT_CAST(name, From, To)                                                                 \
    KERNEL(name, Map) {                                                                            \
        map1<To, From>(p, [](float x) { return x; });                                              \
    }

// Mixed-precision models convert whole activations, so these pairs move in packs.
FLOAT_CAST(f32_to_f16, f32, f16)
FLOAT_CAST(f32_to_bf16, f32, bf16)
FLOAT_CAST(f16_to_f32, f16, f32)
FLOAT_CAST(bf16_to_f32, bf16, f32)

// Truncates, and sets the last bit if anything was lost. Rounding the result to a narrower float
// is then the same as rounding the value itself.
INLINE float rounded_to_odd(f64 x) {
    float nearest = float(x);
    f64 size = nearest < 0 ? -f64(nearest) : f64(nearest), exact = x < 0 ? -x : x;
    return __uint_as_float((__float_as_uint(nearest) - (size > exact)) |
                           (size > exact || size < exact));
}

INLINE float rounded_to_odd(u64 x) {
    int lost = x >> 24 ? 40 - __clzll(x) : 0;
    u64 kept = x >> lost;
    return float((kept | (kept << lost != x)) << lost);
}

INLINE float rounded_to_odd(i64 x) {
    return x < 0 ? -rounded_to_odd(0 - u64(x)) : rounded_to_odd(u64(x));
}

// The integer's low 64 bits. A float that no integer holds gives 0.
template <class N> INLINE u64 integer_bits(N x) { return u64(x); }
INLINE u64 integer_bits(f64 x) {
    return x >= 0 && x < 0x1p64 ? u64(x) : x < 0 && x >= -0x1p63 ? u64(i64(x)) : 0;
}

template <class E> INLINE E &element(const Map &p, int operand, i32 offset) {
    return reinterpret_cast<E *>(p.addresses[operand])[offset];
}

template <class N> INLINE void store(const Map &p, i32 at, N x) {
    switch (p.mode & 0xff) {
    case DTYPE_BOOLEAN: element<boolean>(p, 0, at) = narrow<boolean>(x != 0); break;
    case DTYPE_I8:
    case DTYPE_U8: element<u8>(p, 0, at) = u8(integer_bits(x)); break;
    case DTYPE_I16:
    case DTYPE_U16: element<u16>(p, 0, at) = u16(integer_bits(x)); break;
    case DTYPE_I32:
    case DTYPE_U32: element<u32>(p, 0, at) = u32(integer_bits(x)); break;
    case DTYPE_I64:
    case DTYPE_U64: element<u64>(p, 0, at) = integer_bits(x); break;
    case DTYPE_F16: element<f16>(p, 0, at) = narrow<f16>(rounded_to_odd(x)); break;
    case DTYPE_BF16: element<bf16>(p, 0, at) = narrow<bf16>(rounded_to_odd(x)); break;
    case DTYPE_F32: element<f32>(p, 0, at) = f32(x); break;
    case DTYPE_F64: element<f64>(p, 0, at) = f64(x); break;
    }
}

// Any pair, an element to a thread. `mode` has the output's dtype, and above it the input's.
KERNEL(any_to_any, Map) {
    u32 item = blockIdx.x * blockDim.x + threadIdx.x;
    if (item >= p.items) return;
    i32 at[2];
    locate(p, item, at);
    i64 whole = 0;
    f64 real = 0;
    bool is_real = false;
    switch (p.mode >> 8) {
    case DTYPE_BOOLEAN: whole = widen(element<boolean>(p, 1, at[1])); break;
    case DTYPE_I8: whole = element<i8>(p, 1, at[1]); break;
    case DTYPE_I16: whole = element<i16>(p, 1, at[1]); break;
    case DTYPE_I32: whole = element<i32>(p, 1, at[1]); break;
    case DTYPE_I64: whole = element<i64>(p, 1, at[1]); break;
    case DTYPE_U8: whole = element<u8>(p, 1, at[1]); break;
    case DTYPE_U16: whole = element<u16>(p, 1, at[1]); break;
    case DTYPE_U32: whole = element<u32>(p, 1, at[1]); break;
    case DTYPE_U64: return store(p, at[0], element<u64>(p, 1, at[1]));
    case DTYPE_F16: real = widen(element<f16>(p, 1, at[1])), is_real = true; break;
    case DTYPE_BF16: real = widen(element<bf16>(p, 1, at[1])), is_real = true; break;
    case DTYPE_F32: real = element<f32>(p, 1, at[1]), is_real = true; break;
    case DTYPE_F64: real = element<f64>(p, 1, at[1]), is_real = true; break;
    }
    if (is_real) {
        store(p, at[0], real);
    } else {
        store(p, at[0], whole);
    }
}
