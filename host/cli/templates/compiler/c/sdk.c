// The stand-in SDK. None of this is part of a real plugin.

#include "sdk.h"

#include <stdlib.h>
#include <string.h>

typedef enum { ADD, MUL, RELU, MATMUL, INPUT, CONSTANT, OUTPUT } Op;

// `a` and `b` are earlier steps; but a constant's `a` is the offset of its data in the program.
typedef struct {
    Op op;
    size_t a, b;
    SdkTensor constant;
} Step;

// One block with no pointers, so it is its own export. The constants' data follows the steps.
struct SdkProgram {
    size_t size, count;
    Step steps[];
};

typedef struct {
    const char *data;
    size_t size;
} Bytes;

static const char *const NO_MEMORY = "out of memory";

static uint64_t varint(Bytes *bytes) {
    uint64_t value = 0;
    for (int shift = 0; bytes->size > 0 && shift < 64; shift += 7) {
        const unsigned char byte = (bytes->size--, *bytes->data++);
        value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) break;
    }
    return value;
}

// Takes the next field with this number from a protobuf message. An integer is left as its bytes.
static bool next(Bytes *message, uint64_t number, Bytes *field) {
    while (message->size > 0) {
        const uint64_t key = varint(message), type = key & 7;
        const uint64_t size = type == 2 ? varint(message) : type == 1 ? 8 : type == 5 ? 4 : 0;
        if (size > message->size) break;
        const char *start = message->data;
        *message = (Bytes){start + size, message->size - size};
        if (type == 0) varint(message);
        if (key >> 3 != number) continue;
        *field = (Bytes){start, message->data - start};
        return true;
    }
    return false;
}

static Bytes first(Bytes message, uint64_t number) {
    Bytes field = {NULL, 0};
    next(&message, number, &field);
    return field;
}

// The position of a name in a list, or else the list's length.
static size_t find_name(const Bytes *names, size_t count, Bytes name) {
    size_t i = 0;
    while (i < count && (names[i].size != name.size || memcmp(names[i].data, name.data, name.size)))
        i++;
    return i;
}

static const Bytes OPS[] = {{"Add", 3}, {"Mul", 3}, {"Relu", 4}, {"MatMul", 6}};

bool sdk_has_op(const char *name, size_t length) {
    return find_name(OPS, INPUT, (Bytes){name, length}) < INPUT;
}

size_t sdk_count(const SdkTensor *tensor) {
    size_t count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    return count;
}

static SdkTensor describe(Bytes initializer) {
    SdkTensor tensor = {0};
    for (Bytes size; tensor.rank < SDK_MAX_RANK && next(&initializer, 1, &size);)
        tensor.shape[tensor.rank++] = varint(&size);
    return tensor;
}

// The numbers here and below are those of the fields in onnx.proto.
enum { NODES = 1, INITIALIZERS = 5, INPUTS = 11, OUTPUTS = 12 };
static const int LISTS[] = {INPUTS, INITIALIZERS, NODES, OUTPUTS};

// Fills in a step, and the name of its value, for each entry of the graph's lists.
static const char *translate(Bytes graph, SdkFindWeight *find, const void *user, Bytes *names,
                             SdkProgram *program) {
    size_t i = 0, end = sizeof *program + program->count * sizeof(Step);
    for (int list = 0; list < 4; list++) {
        for (Bytes rest = graph, entry; next(&rest, LISTS[list], &entry); i++) {
            Step *step = &program->steps[i];
            if (LISTS[list] == INPUTS) {
                step->op = INPUT;
                names[i] = first(entry, 1);
            } else if (LISTS[list] == INITIALIZERS) {
                *step = (Step){.op = CONSTANT, .a = end, .constant = describe(entry)};
                names[i] = first(entry, 8);
                const void *data = first(entry, 9).data;
                if (!data && !(data = find(user, names[i].data, names[i].size)))
                    return "a weight has no data";
                memcpy((char *)program + end, data, sdk_count(&step->constant) * sizeof(float));
                end += sdk_count(&step->constant) * sizeof(float);
            } else {
                const bool is_node = LISTS[list] == NODES;
                step->op = is_node ? find_name(OPS, INPUT, first(entry, 4)) : OUTPUT;
                if (step->op == INPUT) return "unknown op";
                if (is_node) names[i] = first(entry, 2);
                step->a = step->b = find_name(names, i, first(entry, 1));
                for (Bytes name; next(&entry, 1, &name);) step->b = find_name(names, i, name);
                if (step->a == i || step->b == i) return "unknown value";
            }
        }
    }
    return NULL;
}

const char *sdk_compile(const void *model, size_t size, SdkFindWeight *find, const void *user,
                        SdkProgram **program) {
    const Bytes graph = first((Bytes){model, size}, 7);
    SdkProgram head = {sizeof head, 0};
    for (int list = 0; list < 4; list++) {
        for (Bytes rest = graph, entry; next(&rest, LISTS[list], &entry); head.count++) {
            head.size += sizeof(Step);
            if (LISTS[list] != INITIALIZERS) continue;
            const SdkTensor constant = describe(entry);
            head.size += sdk_count(&constant) * sizeof(float);
        }
    }
    Bytes *names = calloc(head.count, sizeof *names);
    const char *failure = NO_MEMORY;
    if ((*program = calloc(1, head.size)) && names) {
        **program = head;
        failure = translate(graph, find, user, names, *program);
    }
    if (failure) free(*program);
    free(names);
    return failure;
}

// Axes are counted from the last.
static int64_t size_of(const SdkTensor *x, size_t axis) {
    return axis < x->rank ? x->shape[x->rank - 1 - axis] : 1;
}

// The element of `x` that is broadcast to an element of `y`.
static float element(const SdkTensor *x, const SdkTensor *y, int64_t index) {
    int64_t at = 0, stride = 1;
    for (size_t axis = 0; axis < y->rank; index /= size_of(y, axis), stride *= size_of(x, axis++))
        at += index % size_of(y, axis) % size_of(x, axis) * stride;
    return x->values[at];
}

static const char *compute(Op op, const SdkTensor *a, const SdkTensor *b, SdkTensor *y) {
    const int64_t depth = size_of(a, 0), width = size_of(b, 0);
    if (op == MATMUL) { // [.., K] times [K, N]
        if (b->rank != 2 || b->shape[0] != depth) return "the shapes cannot be multiplied";
        memcpy(y->shape, a->shape, sizeof y->shape);
        y->shape[(y->rank = a->rank) - 1] = width;
    } else {
        y->rank = a->rank > b->rank ? a->rank : b->rank;
        for (size_t axis = 0; axis < y->rank; axis++) {
            const int64_t m = size_of(a, axis), n = size_of(b, axis);
            if (m != n && m != 1 && n != 1) return "the shapes do not broadcast";
            y->shape[y->rank - 1 - axis] = m == 1 ? n : m;
        }
    }
    if (!(y->values = calloc(sdk_count(y) + 1, sizeof(float)))) return NO_MEMORY;
    for (size_t i = 0, count = sdk_count(y); i < count; i++) {
        if (op == MATMUL) {
            for (int64_t k = 0; k < depth; k++)
                y->values[i] += a->values[i / width * depth + k] * b->values[k * width + i % width];
        } else {
            const float p = element(a, y, i), q = element(b, y, i);
            y->values[i] = op == ADD ? p + q : op == MUL ? p * q : op == RELU && p < 0 ? 0 : p;
        }
    }
    return NULL;
}

const char *sdk_run(const SdkProgram *program, const SdkTensor *inputs, SdkTensor *results) {
    SdkTensor *values = calloc(program->count, sizeof *values);
    if (!values) return NO_MEMORY;
    const char *failure = NULL;
    for (size_t i = 0; i < program->count && !failure; i++) {
        const Step *step = &program->steps[i];
        if (step->op == INPUT) {
            values[i] = *inputs++;
        } else if (step->op == CONSTANT) {
            values[i] = step->constant;
            values[i].values = (float *)((char *)program + step->a);
        } else {
            SdkTensor *result = step->op == OUTPUT ? results++ : &values[i];
            failure = compute(step->op, &values[step->a], &values[step->b], result);
        }
    }
    for (size_t i = 0; i < program->count; i++) {
        if (program->steps[i].op < INPUT) free(values[i].values);
    }
    free(values);
    return failure;
}

const void *sdk_export(const SdkProgram *program, size_t *size) {
    *size = program->size;
    return program;
}

const char *sdk_import(const void *bytes, size_t size, SdkProgram **program) {
    if (size < sizeof **program || memcmp(bytes, &size, sizeof size)) return "it is not a program";
    if (!(*program = malloc(size))) return NO_MEMORY;
    memcpy(*program, bytes, size);
    return NULL;
}

void sdk_free(SdkProgram *program) {
    free(program);
}
