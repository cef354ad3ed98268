// Primitives: the kernels from which the host builds whole models. They are written to be read,
// not to be fast. The host has checked each call's inputs and allocated its output.

#include <math.h>

#include "plugbay.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

// ---- Finding elements

// A tensor lies at an offset in one of the allocations that device.c made.
static void *start(const PlugbayTensor *tensor) {
    return (char *)tensor->handle + tensor->offset;
}

static int64_t count(const PlugbayTensor *tensor) {
    int64_t product = 1;
    for (uint64_t axis = 0; axis < tensor->rank; axis++) {
        product *= tensor->shape[axis];
    }
    return product;
}

// The address of the element that comes `index`th in row-major order. Strides count elements. They
// are 0 along a broadcast axis, and negative along a reversed one.
static void *element(const PlugbayTensor *tensor, int64_t index) {
    int64_t position = index;
    if (!(tensor->flags & PLUGBAY_TENSOR_CONTIGUOUS)) {
        position = 0;
        for (uint64_t axis = tensor->rank; axis-- > 0;) {
            position += index % tensor->shape[axis] * tensor->strides[axis];
            index /= tensor->shape[axis];
        }
    }
    return (char *)start(tensor) + position * (tensor->dtype.bits / 8);
}

// ---- Moving elements

// Both sides are strided, which makes this Transpose, Slice, Expand, Split and Concat too.
static PlugbayError *copy(void *state, const PlugbayCall *call) {
    const PlugbayTensor *x = call->inputs[0], *y = call->outputs[0];
    for (int64_t i = 0, n = count(y); i < n; i++) {
        memcpy(element(y, i), element(x, i), y->dtype.bits / 8);
    }
    return NULL;
}

// data [outer, n, inner], indices [picks] -> Y [outer, picks, inner]
static PlugbayError *gather(void *state, const PlugbayCall *call) {
    const PlugbayTensor *data = call->inputs[0], *y = call->outputs[0];
    const int64_t *indices = start(call->inputs[1]);
    const int64_t outer = data->shape[0], n = data->shape[1], inner = data->shape[2];
    const int64_t picks = y->shape[1];
    for (int64_t pick = 0; pick < picks; pick++) {
        const int64_t index = indices[pick] < 0 ? indices[pick] + n : indices[pick];
        if (index < 0 || index >= n) {
            PlugbayStr message = PLUGBAY_STR("an index is out of range");
            return call->host->error(PLUGBAY_CODE_OUT_OF_RANGE, message);
        }
        for (int64_t o = 0; o < outer; o++) {
            const void *row = element(data, (o * n + index) * inner);
            memcpy(element(y, (o * picks + pick) * inner), row, inner * (y->dtype.bits / 8));
        }
    }
    return NULL;
}

static PlugbayError *where(void *state, const PlugbayCall *call) {
    const PlugbayTensor *z = call->outputs[0];
    for (int64_t i = 0, n = count(z); i < n; i++) {
        const uint8_t *condition = element(call->inputs[0], i);
        memcpy(element(z, i), element(call->inputs[*condition ? 1 : 2], i), z->dtype.bits / 8);
    }
    return NULL;
}

// ---- Arithmetic

// Defines the kernel `name`, which computes `expression` from each float `x`.
#define UNARY(name, expression) \
    static PlugbayError *name(void *state, const PlugbayCall *call) { \
        float *y = start(call->outputs[0]); \
        for (int64_t i = 0, n = count(call->outputs[0]); i < n; i++) { \
            const float x = *(float *)element(call->inputs[0], i); \
            y[i] = (expression); \
        } \
        return NULL; \
    }

// The same from `a` and `b`, which the host has broadcast to the output's shape.
#define BINARY(name, Input, Output, expression) \
    static PlugbayError *name(void *state, const PlugbayCall *call) { \
        Output *y = start(call->outputs[0]); \
        for (int64_t i = 0, n = count(call->outputs[0]); i < n; i++) { \
            const Input a = *(Input *)element(call->inputs[0], i); \
            const Input b = *(Input *)element(call->inputs[1], i); \
            y[i] = (expression); \
        } \
        return NULL; \
    }

// Unlike fmax, this gives NaN if either is.
static double greater(double a, double b) {
    return a > b || isnan(a) ? a : b;
}

UNARY(exponential, expf(x))
UNARY(square_root, sqrtf(x))
UNARY(error_function, erff(x))
UNARY(hyperbolic_tangent, tanhf(x))
UNARY(logarithm, logf(x))
UNARY(round_down, floorf(x))
BINARY(add, float, float, a + b)
BINARY(add_int64, uint64_t, uint64_t, a + b) // Unsigned, so that it may wrap.
BINARY(multiply, float, float, a * b)
BINARY(divide, float, float, a / b)
BINARY(maximum, float, float, greater(a, b))
BINARY(less_float, float, uint8_t, a < b)
BINARY(less_int64, int64_t, uint8_t, a < b)
BINARY(equal_float, float, uint8_t, a == b)
BINARY(equal_int64, int64_t, uint8_t, a == b)

// A [batch.., M, K] times B [batch.., K, N] -> Y [batch.., M, N]
static PlugbayError *matmul(void *state, const PlugbayCall *call) {
    const PlugbayTensor *output = call->outputs[0];
    const int64_t m = output->shape[output->rank - 2], n = output->shape[output->rank - 1];
    const int64_t k = call->inputs[0]->shape[output->rank - 1];
    for (int64_t row = 0, rows = count(output) / n; row < rows; row++) {
        const float *a = (float *)start(call->inputs[0]) + row * k;
        const float *b = (float *)start(call->inputs[1]) + row / m * k * n;
        float *y = (float *)start(output) + row * n;
        memset(y, 0, n * sizeof *y);
        for (int64_t p = 0; p < k; p++) {
            for (int64_t j = 0; j < n; j++) {
                y[j] += a[p] * b[p * n + j];
            }
        }
    }
    return NULL;
}

// ---- Reductions. Whatever axes a model names, they arrive as [outer, n, inner] -> [outer, inner]

// The `j`th of the n values that output `i` is made from.
static float term(const PlugbayTensor *x, int64_t i, int64_t j) {
    const int64_t n = x->shape[1], inner = x->shape[2];
    return ((float *)start(x))[(i / inner * n + j) * inner + i % inner];
}

static PlugbayError *reduce(const PlugbayCall *call, double empty, double (*fold)(double, double)) {
    const PlugbayTensor *x = call->inputs[0];
    float *y = start(call->outputs[0]);
    for (int64_t i = 0, outputs = count(call->outputs[0]); i < outputs; i++) {
        double result = empty;
        for (int64_t j = 0; j < x->shape[1]; j++) {
            result = fold(result, term(x, i, j));
        }
        y[i] = (float)result;
    }
    return NULL;
}

static double plus(double a, double b) {
    return a + b;
}

static PlugbayError *reduce_sum(void *state, const PlugbayCall *call) {
    return reduce(call, 0, plus);
}

static PlugbayError *reduce_sum_int64(void *state, const PlugbayCall *call) {
    const uint64_t *x = start(call->inputs[0]);
    const int64_t n = call->inputs[0]->shape[1], inner = call->inputs[0]->shape[2];
    uint64_t *y = start(call->outputs[0]);
    for (int64_t i = 0, outputs = count(call->outputs[0]); i < outputs; i++) {
        y[i] = 0;
        for (int64_t j = 0; j < n; j++) {
            y[i] += x[(i / inner * n + j) * inner + i % inner];
        }
    }
    return NULL;
}

static PlugbayError *reduce_max(void *state, const PlugbayCall *call) {
    return reduce(call, -INFINITY, greater);
}

// NaN counts as the greatest value.
static PlugbayError *arg_max(void *state, const PlugbayCall *call) {
    const PlugbayTensor *x = call->inputs[0];
    const int select_last_index = call->attributes[0]->integer != 0;
    int64_t *y = start(call->outputs[0]);
    for (int64_t i = 0, outputs = count(call->outputs[0]); i < outputs; i++) {
        y[i] = 0;
        for (int64_t j = 1; j < x->shape[1]; j++) {
            const float value = term(x, i, j), best = term(x, i, y[i]);
            const int beats = value > best || (isnan(value) && !isnan(best));
            const int ties = value == best || (isnan(value) && isnan(best));
            if (beats || (ties && select_last_index)) y[i] = j;
        }
    }
    return NULL;
}

// ---- Cast, between bool, uint8, int32, int64 and float32

static void store_integer(void *y, PlugbayDType dtype, int64_t value) {
    if (dtype.code == PLUGBAY_DTYPE_FLOAT) {
        *(float *)y = (float)value;
    } else if (dtype.code == PLUGBAY_DTYPE_BOOL) {
        *(uint8_t *)y = value != 0;
    } else if (dtype.bits == 8) {
        *(uint8_t *)y = (uint8_t)value;
    } else if (dtype.bits == 32) {
        *(int32_t *)y = (int32_t)value;
    } else {
        *(int64_t *)y = value;
    }
}

// C leaves a float that does not fit undefined. Like the CPU, this saturates, and takes NaN as 0.
static int64_t float_to_integer(float value, PlugbayDType dtype) {
    const int64_t largest = dtype.bits == 32 ? INT32_MAX : INT64_MAX;
    if (dtype.code == PLUGBAY_DTYPE_BOOL) return value != 0;
    if (dtype.bits == 8) return value > 0 ? (int64_t)fminf(value, UINT8_MAX) : 0;
    if (value >= (float)largest) return largest;
    if (value <= -(float)largest) return -largest - 1;
    return isnan(value) ? 0 : (int64_t)value;
}

// The two types always differ, so one of them is an integer or a bool.
static PlugbayError *cast(void *state, const PlugbayCall *call) {
    const PlugbayTensor *x = call->inputs[0], *y = call->outputs[0];
    for (int64_t i = 0, n = count(y); i < n; i++) {
        const void *source = element(x, i);
        int64_t value;
        if (x->dtype.code == PLUGBAY_DTYPE_FLOAT) {
            value = float_to_integer(*(const float *)source, y->dtype);
        } else if (x->dtype.code == PLUGBAY_DTYPE_BOOL) {
            value = *(const uint8_t *)source != 0;
        } else if (x->dtype.bits == 8) {
            value = *(const uint8_t *)source;
        } else {
            value = x->dtype.bits == 32 ? *(const int32_t *)source : *(const int64_t *)source;
        }
        store_integer(element(y, i), y->dtype, value);
    }
    return NULL;
}

// ---- Registration

static const PlugbayDType floats[] = {PLUGBAY_F32};
static const PlugbayDType integers[] = {PLUGBAY_I64};
static const PlugbayDType common[] = {PLUGBAY_F32, PLUGBAY_I64, PLUGBAY_I32, PLUGBAY_BOOL};
// Quantised weights are packed in bytes.
static const PlugbayDType stored[] = {
    PLUGBAY_F32, PLUGBAY_I64, PLUGBAY_I32, PLUGBAY_U8, PLUGBAY_BOOL,
};
// Copy moves bits, so the host uses it for every type of these sizes.
static const PlugbayDType sizes[] = {PLUGBAY_U8, PLUGBAY_U16, PLUGBAY_U32, PLUGBAY_U64};

#define KERNEL(name, types, function) \
    .op = PLUGBAY_STR(name), .dtypes = types, .dtype_count = sizeof types / sizeof *types, \
    .compute = function

// The host gives any other kernel contiguous inputs, which it makes with Copy.
#define STRIDED .flags = PLUGBAY_KERNEL_STRIDED

static const PlugbayKernel kernels[] = {
    // These twelve run a transformer.
    {KERNEL("Copy", sizes, copy), STRIDED, .domain = PLUGBAY_STR("plugbay")},
    {KERNEL("Gather", stored, gather)},
    {KERNEL("Cast", stored, cast), STRIDED},
    {KERNEL("Add", floats, add), STRIDED},
    {KERNEL("Mul", floats, multiply), STRIDED},
    {KERNEL("Div", floats, divide), STRIDED},
    {KERNEL("Exp", floats, exponential), STRIDED},
    {KERNEL("Sqrt", floats, square_root), STRIDED},
    {KERNEL("Erf", floats, error_function), STRIDED},
    {KERNEL("ReduceSum", floats, reduce_sum)},
    {KERNEL("ReduceMax", floats, reduce_max)},
    {KERNEL("MatMul", floats, matmul)},
    // These add other activations, masks and classifiers. An op may have a kernel for each type.
    {KERNEL("Max", floats, maximum), STRIDED},
    {KERNEL("Tanh", floats, hyperbolic_tangent), STRIDED},
    {KERNEL("Log", floats, logarithm), STRIDED},
    {KERNEL("Floor", floats, round_down), STRIDED},
    {KERNEL("ArgMax", floats, arg_max)},
    {KERNEL("Where", common, where), STRIDED},
    {KERNEL("Less", floats, less_float), STRIDED},
    {KERNEL("Less", integers, less_int64), STRIDED},
    {KERNEL("Equal", floats, equal_float), STRIDED},
    {KERNEL("Equal", integers, equal_int64), STRIDED},
    // A decoder counts the tokens in its mask.
    {KERNEL("Add", integers, add_int64), STRIDED},
    {KERNEL("ReduceSum", integers, reduce_sum_int64)},
};

PlugbayError *register_kernels(const PlugbayHost *host, PlugbayStr kind) {
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
        PlugbayKernel kernel = kernels[i];
        kernel.struct_size = sizeof kernel;
        kernel.device_kind = kind;
        PlugbayError *error = host->register_kernel(host, &kernel);
        if (error) return error;
    }
    return NULL;
}
