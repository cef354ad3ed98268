// A stand-in for a vendor's SDK, which knows nothing of Plugbay. It compiles ONNX into a list of
// steps, runs them, and exports and imports them. Replace it with the real one.
//
// A function that can fail gives a message, or null. Several threads may run one program.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SDK_VERSION "stand-in 1"
#define SDK_MAX_RANK 16

typedef struct SdkProgram SdkProgram;

typedef struct {
    size_t rank;
    int64_t shape[SDK_MAX_RANK];
    float *values;
} SdkTensor;

// Gives the data of an initializer that the model does not hold, or null.
typedef const void *SdkFindWeight(const void *user, const char *name, size_t length);

bool sdk_has_op(const char *name, size_t length);

const char *sdk_compile(const void *model, size_t size, SdkFindWeight *find, const void *user,
                        SdkProgram **program);

// The caller frees the values of each result, even after a failure.
const char *sdk_run(const SdkProgram *program, const SdkTensor *inputs, SdkTensor *results);

size_t sdk_count(const SdkTensor *tensor);

// The bytes last as long as the program.
const void *sdk_export(const SdkProgram *program, size_t *size);

const char *sdk_import(const void *bytes, size_t size, SdkProgram **program);

void sdk_free(SdkProgram *program);
