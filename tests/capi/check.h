// What the C tests of libplugbay share. Each file is a program, which test_embedding.py or
// test_dlpack_cuda.py builds and runs in an empty folder.
#pragma once

#include <plugbay_embed.h>

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) check_at(__FILE__, __LINE__, (condition), #condition)
#define SAME(text, expected) CHECK(strcmp(text, expected) == 0)
#define OK(call) expect_at(__FILE__, __LINE__, call, 0, "")
// The call must fail with this code, and a message that has these words.
#define FAILS(call, code, words) expect_at(__FILE__, __LINE__, call, PLUGBAY_CODE_##code, words)

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define STRINGS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define FLOATS(...) (const float[]){__VA_ARGS__}, COUNT(((const float[]){__VA_ARGS__}))
// The tensor's elements must be these floats.
#define HOLDS(tensor, ...) CHECK(holds(tensor, FLOATS(__VA_ARGS__)))

static inline void check_at(const char *file, int line, int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\n", file, line, what);
    exit(1);
}

static inline void expect_at(const char *file, int line, PlugbayError *error, uint32_t code,
                             const char *words) {
    if (!error) {
        check_at(file, line, code == 0, "the call succeeded");
        return;
    }
    const char *message = error->message.data;
    const int is_whole = strlen(message) == error->message.length;
    check_at(file, line, error->code == code && is_whole && strstr(message, words), message);
    plugbay_error_free(error);
}

static inline int holds(const plugbay_tensor *tensor, const float *expected, size_t count) {
    float found[64];
    OK(plugbay_tensor_read(tensor, found, count * sizeof *found));
    return memcmp(found, expected, count * sizeof *found) == 0;
}

static inline plugbay_tensor *vector(const plugbay_device *device, const float *values,
                                     size_t count) {
    plugbay_tensor *tensor;
    const int64_t shape = (int64_t)count;
    OK(plugbay_tensor_new(device, (PlugbayDType)PLUGBAY_F32, 1, &shape, values, 4 * count,
                          &tensor));
    return tensor;
}

static inline plugbay_tensor *binary(const plugbay_device *device, const char *op,
                                     const plugbay_tensor *a, const plugbay_tensor *b) {
    plugbay_tensor *result;
    OK(plugbay_device_call(device, op, (const plugbay_tensor *[]){a, b}, 2, NULL, &result, 1));
    return result;
}

// A result that will turn out to be spoilt, on a device that queues Gather.
static inline plugbay_tensor *gathered_out_of_range(const plugbay_device *device) {
    plugbay_tensor *values = vector(device, FLOATS(1, 2)), *index;
    const int64_t past = 2;
    OK(plugbay_tensor_new(device, (PlugbayDType)PLUGBAY_I64, 0, NULL, &past, 8, &index));
    plugbay_tensor *result = binary(device, "Gather", values, index);
    plugbay_tensor_free(index);
    plugbay_tensor_free(values);
    return result;
}

// A runtime with the linked-in plugins and the asynchronous fixture, whose file is $QUEUE.
static inline plugbay_runtime *with_queue(const char *const *options) {
    plugbay_config *config;
    plugbay_runtime *runtime;
    OK(plugbay_config_new(&config));
    OK(plugbay_config_set_discover(config, 0));
    OK(plugbay_runtime_new(config, &runtime));
    plugbay_config_free(config);
    OK(plugbay_runtime_load_plugin(runtime, getenv("QUEUE"), options));
    return runtime;
}

static inline plugbay_device *opened(const plugbay_runtime *runtime, const char *name) {
    plugbay_device *device;
    OK(plugbay_device_open(runtime, name, &device));
    return device;
}
