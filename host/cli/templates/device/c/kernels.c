// The device's kernels. An op with none here is written as other ops, or runs on the CPU.
//
// Before it calls one of these, the host has checked the inputs, broadcast them to one shape, made
// them contiguous and allocated the output.

#include "plugbay.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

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

static PlugbayError *add(void *state, const PlugbayCall *call) {
    const float *a = start(call->inputs[0]), *b = start(call->inputs[1]);
    float *y = start(call->outputs[0]);
    for (int64_t i = 0, n = count(call->outputs[0]); i < n; i++) {
        y[i] = a[i] + b[i];
    }
    return NULL;
}

static PlugbayError *relu(void *state, const PlugbayCall *call) {
    const float *x = start(call->inputs[0]);
    float *y = start(call->outputs[0]);
    for (int64_t i = 0, n = count(call->outputs[0]); i < n; i++) {
        y[i] = x[i] < 0 ? 0 : x[i]; // Unlike fmaxf, this keeps a NaN.
    }
    return NULL;
}

PlugbayError *register_kernels(const PlugbayHost *host, PlugbayStr kind) {
    static const PlugbayDType floats[] = {PLUGBAY_F32};
    static const PlugbayKernel kernels[] = {
        {.op = PLUGBAY_STR("Add"), .dtypes = floats, .dtype_count = 1, .compute = add},
        {.op = PLUGBAY_STR("Relu"), .dtypes = floats, .dtype_count = 1, .compute = relu},
    };
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
        PlugbayKernel kernel = kernels[i];
        kernel.struct_size = sizeof kernel;
        kernel.device_kind = kind;
        PlugbayError *error = host->register_kernel(host, &kernel);
        if (error) return error;
    }
    return NULL;
}
