// Cast.
#include "cast.cuh"
#include "map.cuh"

#define FLOAT_CAST(name, From, To)                                                                 \
    KERNEL(name, Map) {                                                                            \
        map<To, From>(p, [](float x) { return x; });                                              \
    }

// Mixed-precision models convert whole activations, so these pairs move in packs.
FLOAT_CAST(f32_to_f16, f32, f16)
FLOAT_CAST(f32_to_bf16, f32, bf16)
FLOAT_CAST(f16_to_f32, f16, f32)
FLOAT_CAST(bf16_to_f32, bf16, f32)

template <class E> INLINE E &element(const Map &p, int operand, i32 offset) {
    return reinterpret_cast<E *>(p.addresses[operand])[offset];
}

template <class N> INLINE void put(const Map &p, i32 at, N x) {
    switch (p.mode & 0xff) {
    case DTYPE_BOOLEAN: element<boolean>(p, 0, at) = cast<boolean>(x); break;
    case DTYPE_I8:
    case DTYPE_U8: element<u8>(p, 0, at) = cast<u8>(x); break;
    case DTYPE_I16:
    case DTYPE_U16: element<u16>(p, 0, at) = cast<u16>(x); break;
    case DTYPE_I32:
    case DTYPE_U32: element<u32>(p, 0, at) = cast<u32>(x); break;
    case DTYPE_I64:
    case DTYPE_U64: element<u64>(p, 0, at) = cast<u64>(x); break;
    case DTYPE_F16: element<f16>(p, 0, at) = cast<f16>(x); break;
    case DTYPE_BF16: element<bf16>(p, 0, at) = cast<bf16>(x); break;
    case DTYPE_F32: element<f32>(p, 0, at) = cast<f32>(x); break;
    case DTYPE_F64: element<f64>(p, 0, at) = cast<f64>(x); break;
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
    case DTYPE_U64: return put(p, at[0], element<u64>(p, 1, at[1]));
    case DTYPE_F16: real = widen(element<f16>(p, 1, at[1])), is_real = true; break;
    case DTYPE_BF16: real = widen(element<bf16>(p, 1, at[1])), is_real = true; break;
    case DTYPE_F32: real = element<f32>(p, 1, at[1]), is_real = true; break;
    case DTYPE_F64: real = element<f64>(p, 1, at[1]), is_real = true; break;
    }
    if (is_real) {
        put(p, at[0], real);
    } else {
        put(p, at[0], whole);
    }
}
