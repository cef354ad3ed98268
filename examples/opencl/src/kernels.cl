// The device's side of kernels.rs, in OpenCL C 1.2. GROUP and RANK come from launch.rs.

// A tensor arrives as a buffer and the byte offset of its element at index zero.
#define TENSOR(x) global uchar *x##_buffer, ulong x##_offset
#define ELEMENTS(T, x) ((global T *)(x##_buffer + x##_offset))

// Elementwise ops

// The output's strides come first. Any stride may be zero or negative.
typedef struct { long rank, shape[RANK], strides[3][RANK]; } Layout;

// Where the element with this row-major index lies in each of the three tensors.
long3 locate(const Layout *layout, long index) {
    long3 at = 0;
    for (long axis = layout->rank - 1; axis >= 0; axis--) {
        at += index % layout->shape[axis] * (long3)(
            layout->strides[0][axis], layout->strides[1][axis], layout->strides[2][axis]);
        index /= layout->shape[axis];
    }
    return at;
}

#define UNARY(name, From, To, value)                                    \
    kernel void name(long count, TENSOR(y), TENSOR(x), Layout layout) { \
        if (get_global_id(0) >= count) return;                          \
        long3 at = locate(&layout, get_global_id(0));                   \
        From x = ELEMENTS(From, x)[at.s1];                              \
        ELEMENTS(To, y)[at.s0] = value;                                 \
    }

#define BINARY(name, value)                                                        \
    kernel void name(long count, TENSOR(y), TENSOR(a), TENSOR(b), Layout layout) { \
        if (get_global_id(0) >= count) return;                                     \
        long3 at = locate(&layout, get_global_id(0));                              \
        float a = ELEMENTS(float, a)[at.s1], b = ELEMENTS(float, b)[at.s2];        \
        ELEMENTS(float, y)[at.s0] = value;                                         \
    }

// Unlike fmax and fmin, ONNX's keep a NaN.
float larger(float a, float b) { return a > b || isnan(a) ? a : b; }
float smaller(float a, float b) { return a < b || isnan(a) ? a : b; }
float sum(float a, float b) { return a + b; }

BINARY(Add_float32, a + b)
BINARY(Sub_float32, a - b)
BINARY(Mul_float32, a * b)
BINARY(Div_float32, a / b)
BINARY(Max_float32, larger(a, b))
BINARY(Min_float32, smaller(a, b))

UNARY(Sqrt_float32, float, float, sqrt(x))
UNARY(Exp_float32, float, float, exp(x))
UNARY(Erf_float32, float, float, erf(x))
UNARY(Tanh_float32, float, float, tanh(x))

UNARY(Cast_float32_int32, float, int, convert_int_sat(x))
UNARY(Cast_float32_int64, float, long, convert_long_sat(x))
UNARY(Cast_float32_bool, float, uchar, x != 0)
UNARY(Cast_int32_float32, int, float, x)
UNARY(Cast_int32_int64, int, long, x)
UNARY(Cast_int32_bool, int, uchar, x != 0)
UNARY(Cast_int64_float32, long, float, x)
UNARY(Cast_int64_int32, long, int, x)
UNARY(Cast_int64_bool, long, uchar, x != 0)
UNARY(Cast_bool_float32, uchar, float, x != 0)
UNARY(Cast_bool_int32, uchar, int, x != 0)
UNARY(Cast_bool_int64, uchar, long, x != 0)

UNARY(Copy_1, uchar, uchar, x)
UNARY(Copy_2, ushort, ushort, x)
UNARY(Copy_4, uint, uint, x)
UNARY(Copy_8, ulong, ulong, x)

// Gather

typedef struct { long n, inner, picks; } Gathering;

// As in plugbay.h.
#define PLUGBAY_FAULT_INDEX 1

// Queued work cannot return an error. It stays in bounds and sets the fault word, which the host
// reports when a result that depends on this one is read.
#define GATHER(name, T)                                                                        \
    kernel void name(long count, TENSOR(y), TENSOR(x), TENSOR(indices), TENSOR(fault),         \
                     Gathering s) {                                                            \
        long i = get_global_id(0), row = i / s.inner;                                          \
        if (i >= count) return;                                                                \
        long index = ELEMENTS(long, indices)[row % s.picks];                                   \
        if (index < -s.n || index >= s.n) {                                                    \
            atomic_xchg(ELEMENTS(uint, fault), PLUGBAY_FAULT_INDEX);                           \
            return;                                                                            \
        }                                                                                      \
        long source = row / s.picks * s.n + (index < 0 ? index + s.n : index);                 \
        ELEMENTS(T, y)[i] = ELEMENTS(T, x)[source * s.inner + i % s.inner];                    \
    }

GATHER(Gather_1, uchar)
GATHER(Gather_2, ushort)
GATHER(Gather_4, uint)
GATHER(Gather_8, ulong)

// Reductions

typedef struct { long n, inner; } Reduction;

// Each item of a group takes every GROUP-th value, and then they combine their totals in pairs.
#define REDUCE(name, identity, combine)                                                \
    kernel void name(long count, TENSOR(y), TENSOR(x), Reduction s) {                  \
        local float totals[GROUP];                                                     \
        long out = get_group_id(0), me = get_local_id(0);                              \
        long first = out / s.inner * s.n * s.inner + out % s.inner;                    \
        float total = identity;                                                        \
        for (long i = me; i < s.n; i += GROUP)                                         \
            total = combine(total, ELEMENTS(float, x)[first + i * s.inner]);           \
        totals[me] = total;                                                            \
        barrier(CLK_LOCAL_MEM_FENCE);                                                  \
        for (int step = GROUP / 2; step > 0; step /= 2) {                              \
            if (me < step) totals[me] = combine(totals[me], totals[me + step]);        \
            barrier(CLK_LOCAL_MEM_FENCE);                                              \
        }                                                                              \
        if (me == 0) ELEMENTS(float, y)[out] = totals[0];                              \
    }

REDUCE(ReduceSum_float32, 0, sum)
REDUCE(ReduceMax_float32, -INFINITY, larger)

// MatMul

typedef struct { long m, k, n; } Product;

// Eight values of a row that has `left` more.
float8 load(global const float *row, long left) {
    if (left >= 8) return vload8(0, row);
    float lanes[8] = {0};
    for (int i = 0; i < left; i++) lanes[i] = row[i];
    return vload8(0, lanes);
}

void store(float8 values, global float *row, long left) {
    float lanes[8];
    vstore8(values, 0, lanes);
    for (int i = 0; i < 8 && i < left; i++) row[i] = lanes[i];
}

// Each item computes 4 rows by 8 columns.
kernel void MatMul_float32(long count, TENSOR(y), TENSOR(a), TENSOR(b), Product s) {
    long tile = get_global_id(0), across = (s.n + 7) / 8, down = (s.m + 3) / 4;
    if (tile >= count) return;
    long column = tile % across * 8, row = tile / across % down * 4, batch = tile / across / down;
    long rows = min(s.m - row, 4L), first = batch * s.m + row;

    float8 sums[4] = {0, 0, 0, 0};
    for (long k = 0; k < s.k; k++) {
        float8 b = load(ELEMENTS(float, b) + (batch * s.k + k) * s.n + column, s.n - column);
        for (long i = 0; i < 4; i++)
            sums[i] += ELEMENTS(float, a)[(first + min(i, rows - 1)) * s.k + k] * b;
    }
    for (long i = 0; i < rows; i++)
        store(sums[i], ELEMENTS(float, y) + (first + i) * s.n + column, s.n - column);
}
