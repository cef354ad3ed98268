// Makes a handle of each kind for calls.h, in which test_embedding.py writes a call of every
// function with each of its pointers null in turn.

#include "check.h"

#include <dlpack_abi.h>

int main(int argc, char **argv) {
    char zeros[4] = {0};
    plugbay_attributes *attributes;
    plugbay_cancellation *cancellation;
    plugbay_config *config;
    plugbay_files *files;
    plugbay_model *model;
    plugbay_plan *plan;
    plugbay_reader *reader;
    plugbay_tensors *tensors;
    plugbay_writer *writer;
    plugbay_runtime *runtime = with_queue(NULL);
    plugbay_device *device = opened(runtime, "cpu");
    plugbay_tensor *tensor = vector(device, FLOATS(1));
    CHECK(argc == 2);
    OK(plugbay_attributes_new(&attributes));
    OK(plugbay_cancellation_new(&cancellation));
    OK(plugbay_config_new(&config));
    OK(plugbay_files_new(runtime, &files));
    OK(plugbay_model_load(files, argv[1], &model));
    OK(plugbay_plan_new(model, device, 0, NULL, &plan));
    OK(plugbay_reader_open(files, argv[1], &reader));
    OK(plugbay_tensors_new(&tensors));
    OK(plugbay_writer_open(files, "written", PLUGBAY_WRITE_REPLACE, &writer));

#include "calls.h"

    plugbay_attributes_free(attributes);
    plugbay_cancellation_free(cancellation);
    plugbay_config_free(config);
    plugbay_device_free(device);
    plugbay_files_free(files);
    plugbay_model_free(model);
    plugbay_plan_free(plan);
    plugbay_reader_free(reader);
    plugbay_runtime_free(runtime);
    plugbay_tensor_free(tensor);
    plugbay_tensors_free(tensors);
    plugbay_writer_free(writer);
}
