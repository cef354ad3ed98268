// The device's compiler. This is the glue to keep: sdk.h stands in for your SDK. Several threads
// may call at once, even with one executable.

#include <stdlib.h>

#include "device.h"
#include "sdk.h"

// A slot has to take arguments that it may not need.
#pragma GCC diagnostic ignored "-Wunused-parameter"

// Null, which is success, if there is no message.
static PlugbayError *failed(const Device *device, uint32_t code, const char *message) {
    return message ? device->host->error(code, plugbay_str(message)) : NULL;
}

static const char *objection(const PlugbayGraphNode *node) {
    if (node->domain.length || !sdk_has_op(node->op.data, node->op.length))
        return "the SDK lacks this op";
    for (uint32_t i = 0; i < node->input_count; i++) {
        const PlugbayTensor *input = node->inputs[i]; // Null if an optional one is left out.
        if (!input) continue;
        if (input->dtype.code != PLUGBAY_DTYPE_FLOAT || input->dtype.bits != 32)
            return "the SDK computes only float32";
        // Sizes may be -1 here, but ranks are known.
        if (input->rank > SDK_MAX_RANK) return "the SDK takes fewer axes";
    }
    if (same(node->op, plugbay_str("MatMul")) && node->inputs[1]->rank != 2)
        return "the SDK multiplies only by a matrix";
    return NULL;
}

// The host writes a declined node as other ops, or runs it on the CPU. Users see the reason.
static PlugbayError *supports(void *device, const PlugbayGraphNode *node) {
    return failed(device, PLUGBAY_CODE_UNIMPLEMENTED, objection(node));
}

static const void *find_weight(const void *user, const char *name, size_t length) {
    const PlugbayGraph *graph = user;
    for (uint32_t i = 0; i < graph->weight_count; i++) {
        const PlugbayWeight *weight = graph->weights[i];
        if (same(weight->name, (PlugbayStr){name, length})) return weight->tensor->data;
    }
    return NULL;
}

// The graph is only lent, so the SDK must copy the weights, unless you set the flag
// PLUGBAY_COMPILER_KEEPS_WEIGHTS.
static PlugbayError *compile(void *device, const PlugbayContext *context, const PlugbayGraph *graph,
                             void **executable) {
    // If your SDK reports progress, ask there too, so that Ctrl-C ends a long compile.
    if (context->is_cancelled(context)) return failed(device, PLUGBAY_CODE_CANCELLED, "cancelled");
    SdkProgram *program = NULL;
    const char *failure =
        sdk_compile(graph->model.data, graph->model.length, find_weight, graph, &program);
    *executable = program;
    return failed(device, PLUGBAY_CODE_INVALID_ARGUMENT, failure);
}

static PlugbayError *run(void *executable, const PlugbayCall *call) {
    SdkTensor *inputs = calloc(call->input_count + call->output_count, sizeof *inputs);
    if (!inputs) return failed(call->device, PLUGBAY_CODE_RESOURCE_EXHAUSTED, "out of memory");
    for (uint32_t i = 0; i < call->input_count; i++) {
        const PlugbayTensor *input = call->inputs[i]; // If it is empty, its data is null.
        inputs[i] = (SdkTensor){.rank = input->rank, .values = input->data};
        for (uint64_t axis = 0; axis < input->rank; axis++)
            inputs[i].shape[axis] = input->shape[axis];
    }
    SdkTensor *results = inputs + call->input_count;
    const char *failure = sdk_run(executable, inputs, results);
    PlugbayError *error = failed(call->device, PLUGBAY_CODE_INVALID_ARGUMENT, failure);
    for (uint32_t i = 0; i < call->output_count; i++) {
        const SdkTensor *result = &results[i];
        const PlugbayTensor *output = NULL;
        if (!error)
            error = call->define_output(call, i, call->outputs[i]->dtype, result->rank,
                                        result->shape, &output);
        if (!error && output->data)
            memcpy(output->data, result->values, sdk_count(result) * sizeof(float));
        free(result->values);
    }
    free(inputs);
    return error;
}

static void destroy(void *executable) {
    sdk_free(executable);
}

// Add whatever else would make a saved program unfit, such as the model of the chip.
static void fingerprint(void *device, PlugbayStr *bytes) {
    *bytes = plugbay_str(SDK_VERSION);
}

static PlugbayError *save(void *device, void *executable, const PlugbayByteSink *sink) {
    size_t size;
    const void *bytes = sdk_export(executable, &size);
    return sink->write(sink, bytes, size);
}

static PlugbayError *load(void *device, const PlugbayContext *context, const PlugbayGraph *graph,
                          PlugbayStr saved, void **executable) {
    SdkProgram *program = NULL;
    const char *failure = sdk_import(saved.data, saved.length, &program);
    *executable = program;
    return failed(device, PLUGBAY_CODE_INVALID_ARGUMENT, failure);
}

const PlugbayCompiler compiler = {
    .struct_size = sizeof compiler,
    .opset = 17, // The host writes every model at this opset, whatever its file has.
    .supports = supports,
    .compile = compile,
    .run = run,
    .destroy = destroy,
    .fingerprint = fingerprint,
    .save = save,
    .load = load,
};
