// DLPack on the host's memory, with the structs of DLPack's own header as Arrow ships it.

#include "check.h"

#include <dlpack_abi.h>

static int deletions;
static int64_t shape[] = {2, 2}, strides[] = {-1, 3};

// The floats 0 to 7 on the heap, where valgrind sees a late read, viewed as [[2, 5], [1, 4]].
static DLTensor fresh(void) {
    float *data = malloc(8 * sizeof *data);
    for (int i = 0; i < 8; i++) data[i] = (float)i;
    return (DLTensor){data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 8};
}

static void delete_versioned(DLManagedTensorVersioned *self) {
    free(self->dl_tensor.data), free(self), deletions++;
}

static void delete_legacy(DLManagedTensor *self) {
    free(self->dl_tensor.data), free(self), deletions++;
}

static DLManagedTensorVersioned *versioned(void) {
    DLManagedTensorVersioned *managed = malloc(sizeof *managed);
    *managed = (DLManagedTensorVersioned){{1, 0}, NULL, delete_versioned, 0, fresh()};
    deletions = 0;
    return managed;
}

static float *first(const DLTensor *tensor) {
    return (float *)((char *)tensor->data + tensor->byte_offset);
}

static void each_struct_goes_in_and_comes_out_as_the_other(const plugbay_device *device) {
    plugbay_tensor *tensor;
    DLManagedTensorVersioned *in = versioned(), *out;
    DLManagedTensor *legacy;
    float *address = first(&in->dl_tensor);
    OK(plugbay_tensor_from_dlpack(device, in, PLUGBAY_DLPACK_NEVER_COPY, &tensor));
    OK(plugbay_tensor_to_dlpack_legacy(tensor, PLUGBAY_DLPACK_NEVER_COPY, 0, &legacy));
    plugbay_tensor_free(tensor);
    const DLTensor *seen = &legacy->dl_tensor;
    CHECK(first(seen) == address && seen->ndim == 2 && seen->device.device_type == kDLCPU);
    CHECK(seen->shape[1] == 2 && seen->strides[0] == -1 && seen->dtype.code == kDLFloat);
    CHECK(deletions == 0);
    legacy->deleter(legacy);
    OK(plugbay_device_synchronize(device));
    CHECK(deletions == 1);

    legacy = malloc(sizeof *legacy);
    *legacy = (DLManagedTensor){fresh(), NULL, delete_legacy};
    OK(plugbay_tensor_from_dlpack_legacy(device, legacy, 0, &tensor));
    plugbay_tensor *sum = binary(device, "Add", tensor, tensor);
    plugbay_tensor_free(tensor);
    FAILS(plugbay_tensor_to_dlpack_legacy(sum, PLUGBAY_DLPACK_NEVER_COPY, 0, &legacy),
          FAILED_PRECONDITION, "read-only");
    OK(plugbay_tensor_to_dlpack_legacy(sum, 0, 0, &legacy));
    *first(&legacy->dl_tensor) = 99;
    legacy->deleter(legacy);
    OK(plugbay_tensor_to_dlpack(sum, 0, 0, &out));
    plugbay_tensor_free(sum);
    CHECK(out->version.major == 1 && out->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
    CHECK(!memcmp(first(&out->dl_tensor), (float[]){4, 10, 2, 8}, 16));
    out->deleter(out);
    OK(plugbay_device_synchronize(device));
    CHECK(deletions == 2);
}

static void a_copy_shares_nothing(const plugbay_device *device) {
    plugbay_tensor *tensor;
    DLManagedTensorVersioned *out;
    OK(plugbay_tensor_from_dlpack(device, versioned(), PLUGBAY_DLPACK_ALWAYS_COPY, &tensor));
    CHECK(deletions == 1);
    OK(plugbay_tensor_to_dlpack(tensor, PLUGBAY_DLPACK_ALWAYS_COPY | PLUGBAY_DLPACK_TO_CPU, 0,
                                &out));
    CHECK(out->flags == DLPACK_FLAG_BITMASK_IS_COPIED);
    *first(&out->dl_tensor) = 99;
    HOLDS(tensor, 2, 5, 1, 4);
    out->deleter(out);
    plugbay_tensor_free(tensor);
}

static void an_attribute_keeps_nothing_of_an_import(const plugbay_device *cpu) {
    plugbay_attributes *attributes;
    plugbay_tensor *tensor;
    DLManagedTensorVersioned *in = versioned();
    in->dl_tensor.strides = NULL;
    OK(plugbay_tensor_from_dlpack(cpu, in, PLUGBAY_DLPACK_NEVER_COPY, &tensor));
    OK(plugbay_attributes_new(&attributes));
    OK(plugbay_attributes_set_tensor(attributes, "value", tensor));
    plugbay_tensor_free(tensor);
    CHECK(deletions == 1);
    OK(plugbay_device_call(cpu, "Constant", NULL, 0, attributes, &tensor, 1));
    HOLDS(tensor, 2, 3, 4, 5);
    plugbay_tensor_free(tensor);
    plugbay_attributes_free(attributes);
}

static void a_refused_struct_is_deleted(const plugbay_device *apart) {
    plugbay_tensor *tensor;
    FAILS(plugbay_tensor_from_dlpack(NULL, versioned(), 0, &tensor), INVALID_ARGUMENT, "device");
    CHECK(deletions == 1);
    FAILS(plugbay_tensor_from_dlpack(apart, versioned(), 0, NULL), INVALID_ARGUMENT, "result");
    CHECK(deletions == 1);
    FAILS(plugbay_tensor_from_dlpack(apart, versioned(), 3, &tensor), INVALID_ARGUMENT, "not both");
    CHECK(deletions == 1);
    FAILS(plugbay_tensor_from_dlpack(apart, versioned(), PLUGBAY_DLPACK_NEVER_COPY, &tensor),
          FAILED_PRECONDITION, "queue:0");
    CHECK(deletions == 1);
}

int main(void) {
    plugbay_runtime *plain = with_queue(NULL);
    plugbay_runtime *sharing = with_queue(STRINGS("host_memory", "on", "kernels", "all"));
    plugbay_device *devices[] = {opened(plain, "cpu"), opened(sharing, "queue"),
                                 opened(plain, "queue")};
    int32_t type, id;
    int64_t stream;
    for (size_t i = 0; i < 2; i++) {
        OK(plugbay_device_dlpack(devices[i], &type, &id, &stream));
        CHECK(type == kDLCPU && id == 0 && stream == 0);
        each_struct_goes_in_and_comes_out_as_the_other(devices[i]);
    }
    FAILS(plugbay_device_dlpack(devices[2], &type, &id, &stream), FAILED_PRECONDITION, "queue:0");
    a_refused_struct_is_deleted(devices[2]);
    an_attribute_keeps_nothing_of_an_import(devices[0]);
    for (size_t i = 0; i < COUNT(devices); i++) {
        a_copy_shares_nothing(devices[i]);
        plugbay_device_free(devices[i]);
    }
    plugbay_runtime_free(plain);
    plugbay_runtime_free(sharing);
}
