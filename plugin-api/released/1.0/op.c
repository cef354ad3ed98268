// A custom op for Plugbay: ScaledAdd(X, Y) = alpha * X + Y.

#include "plugbay.h"

#define NAME "scaled"
#define DOMAIN_NAME "com.example.scaled"
#define OP_NAME "ScaledAdd"

// What `plugbay check` holds the op's kernels to, as JSON.
#define EXAMPLES \
    "[{\"attributes\": {\"alpha\": 2.0}," \
    "  \"inputs\": [{\"dtype\": \"float32\", \"shape\": [3], \"values\": [1, -2, 0.5]}," \
    "               {\"dtype\": \"float32\", \"shape\": [3], \"values\": [10, 20, 30]}]," \
    "  \"outputs\": [{\"dtype\": \"float32\", \"shape\": [3], \"values\": [12, 16, 31]}]}," \
    " {\"inputs\": [{\"dtype\": \"float32\", \"shape\": [2, 1], \"values\": [1, 2]}," \
    "               {\"dtype\": \"float32\", \"shape\": [2, 1], \"values\": [3, 4]}]," \
    "  \"outputs\": [{\"dtype\": \"float32\", \"shape\": [2, 1], \"values\": [4, 6]}]}]"

// Checks the inputs, and gives the output's type and shape. A size that is not known yet is -1.
static PlugbayError *infer(void *state, const PlugbayCall *call) {
    (void)state;
    const PlugbayTensor *x = call->inputs[0], *y = call->inputs[1];
    int agree = x->rank == y->rank;
    for (uint64_t axis = 0; agree && axis < x->rank; axis++) {
        agree = x->shape[axis] == y->shape[axis] || x->shape[axis] == -1 || y->shape[axis] == -1;
    }
    if (!agree) {
        PlugbayStr message = PLUGBAY_STR("X and Y must have one shape");
        return call->host->error(PLUGBAY_CODE_INVALID_ARGUMENT, message);
    }
    return call->define_output(call, 0, x->dtype, x->rank, x->shape, NULL);
}

// The inputs are contiguous and have passed `infer`, and the output is allocated.
static PlugbayError *compute(void *state, const PlugbayCall *call) {
    (void)state;
    const float alpha = (float)call->attributes[0]->number;
    const float *x = call->inputs[0]->data, *y = call->inputs[1]->data;
    const PlugbayTensor *output = call->outputs[0];
    float *z = output->data;
    int64_t count = 1;
    for (uint64_t axis = 0; axis < output->rank; axis++) {
        count *= output->shape[axis];
    }
    for (int64_t i = 0; i < count; i++) {
        z[i] = alpha * x[i] + y[i];
    }
    return NULL;
}

// Runs whenever Plugbay starts. The host copies these tables.
PlugbayError *plugbay_plugin_init(const PlugbayHost *host) {
    static const PlugbayField fields[] = PLUGBAY_FIELDS;
    const PlugbayPlugin plugin = {
        .struct_size = sizeof plugin,
        .abi_major = PLUGBAY_ABI_MAJOR,
        .abi_minor = PLUGBAY_ABI_MINOR,
        .name = PLUGBAY_STR(NAME),
        .version = PLUGBAY_STR("0.1.0"),
        .description = PLUGBAY_STR("A new op"),
        .fields = fields,
        .field_count = sizeof fields / sizeof *fields,
    };
    const PlugbayAttribute alpha = {
        .struct_size = sizeof alpha,
        .name = PLUGBAY_STR("alpha"),
        .kind = PLUGBAY_ATTRIBUTE_FLOAT,
        .number = 1.0, // The default.
    };
    const PlugbayAttribute *const attributes[] = {&alpha};
    const PlugbayOp op = {
        .struct_size = sizeof op,
        .domain = PLUGBAY_STR(DOMAIN_NAME),
        .name = PLUGBAY_STR(OP_NAME),
        .flags = PLUGBAY_OP_PURE, // The host may compute it ahead of time on constants.
        .required_inputs = 2,
        .output_count = 1,
        .attributes = attributes,
        .attribute_count = 1,
        .infer = infer,
        .examples = PLUGBAY_STR(EXAMPLES),
    };
    const PlugbayDType dtypes[] = {PLUGBAY_F32};
    const PlugbayKernel kernel = {
        .struct_size = sizeof kernel,
        .domain = PLUGBAY_STR(DOMAIN_NAME),
        .op = PLUGBAY_STR(OP_NAME),
        // The CPU is another plugin's device. `host.v1` gives the kernel each tensor's `data`.
        .device_kind = PLUGBAY_STR("cpu"),
        .native_interface = PLUGBAY_STR("host.v1"),
        .dtypes = dtypes,
        .dtype_count = 1,
        .compute = compute,
    };
    PlugbayError *error = host->declare(host, &plugin);
    if (!error) error = host->register_op(host, &op);
    if (!error) error = host->register_kernel(host, &kernel);
    return error;
}
