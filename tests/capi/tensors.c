// Devices, tensors and ops.

#include "check.h"

static const PlugbayDType F32 = PLUGBAY_F32;
static plugbay_device *cpu, *queue;

static void a_tensor_is_a_copy_that_describes_itself(void) {
    int16_t values[] = {1, 2, 3, 4, 5, 6}, found[6];
    const int64_t shape[] = {2, 3}, none[] = {2, 0};
    plugbay_tensor *tensor, *clone, *bad;
    OK(plugbay_tensor_new(cpu, (PlugbayDType)PLUGBAY_I16, 2, shape, values, 12, &tensor));
    values[5] = 0;
    OK(plugbay_tensor_clone(tensor, &clone));
    plugbay_tensor_free(tensor);
    CHECK(plugbay_tensor_rank(clone) == 2 && plugbay_tensor_shape(clone)[1] == 3);
    CHECK(plugbay_tensor_size(clone) == 12 && plugbay_tensor_dtype(clone).bits == 16);
    OK(plugbay_tensor_read(clone, found, sizeof found));
    CHECK(found[0] == 1 && found[5] == 6);
    FAILS(plugbay_tensor_read(clone, found, 10), INVALID_ARGUMENT, "12 bytes");
    plugbay_tensor_free(clone);

    OK(plugbay_tensor_new(queue, F32, 2, none, NULL, 0, &tensor));
    OK(plugbay_tensor_read(tensor, NULL, 0));
    plugbay_tensor_free(tensor);
    FAILS(plugbay_tensor_new(cpu, F32, 2, shape, values, 12, &bad), INVALID_ARGUMENT, "24 bytes");
    FAILS(plugbay_tensor_new(cpu, F32, 1, (int64_t[]){-1}, values, 4, &bad), INVALID_ARGUMENT,
          "negative");
    const PlugbayDType complex = {5, 64, 1};
    FAILS(plugbay_tensor_new(cpu, complex, 0, NULL, values, 8, &bad), UNIMPLEMENTED, "code 5");
}

static void tensors_pass_between_devices_and_streams(void) {
    plugbay_device *stream, *home;
    plugbay_tensor *x = vector(cpu, FLOATS(1, 2)), *moved;
    OK(plugbay_tensor_to(x, queue, &moved));
    OK(plugbay_tensor_device(moved, &home));
    SAME(plugbay_device_name(home), "queue:0");
    OK(plugbay_device_new_stream(home, &stream));
    plugbay_tensor *sum = binary(stream, "Add", moved, x);
    CHECK(plugbay_device_fallbacks(stream) == 0);
    plugbay_tensor *power = binary(stream, "Pow", sum, x);
    CHECK(plugbay_device_fallbacks(stream) == 1);
    OK(plugbay_device_synchronize(stream));
    plugbay_device_free(stream);
    plugbay_device_free(home);
    HOLDS(power, 2, 16);
    plugbay_tensor *all[] = {x, moved, sum, power};
    for (size_t i = 0; i < COUNT(all); i++) plugbay_tensor_free(all[i]);
}

static void a_late_fault_is_the_error_of_the_read(void) {
    plugbay_tensor *spoilt = gathered_out_of_range(queue);
    float value;
    FAILS(plugbay_tensor_read(spoilt, &value, 4), OUT_OF_RANGE, "Gather");
    plugbay_tensor_free(spoilt);
}

// Runs an op with one output, and starts `*attributes` afresh.
static plugbay_tensor *run(const char *op, const plugbay_tensor *const *inputs, size_t count,
                           plugbay_attributes **attributes) {
    plugbay_tensor *output;
    OK(plugbay_device_call(cpu, op, inputs, count, *attributes, &output, 1));
    plugbay_attributes_free(*attributes);
    OK(plugbay_attributes_new(attributes));
    return output;
}

static void every_kind_of_attribute_reaches_its_op(void) {
    plugbay_attributes *attributes;
    plugbay_tensor *x = vector(cpu, FLOATS(-2, 4)), *cube, *square, *y[7];
    const plugbay_tensor *one[] = {x};
    OK(plugbay_tensor_new(cpu, F32, 2, (int64_t[]){2, 2}, (float[]){1, 2, 3, 4}, 16, &square));
    OK(plugbay_tensor_new(cpu, F32, 3, (int64_t[]){1, 1, 1}, (float[]){3}, 4, &cube));
    OK(plugbay_attributes_new(&attributes));

    OK(plugbay_attributes_set_float(attributes, "alpha", 9));
    OK(plugbay_attributes_set_float(attributes, "alpha", 0.5));
    HOLDS(y[0] = run("LeakyRelu", one, 1, &attributes), -1, 4);
    OK(plugbay_attributes_set_int(attributes, "axis", 0));
    HOLDS(y[1] = run("Concat", (const plugbay_tensor *[]){x, x}, 2, &attributes), -2, 4, -2, 4);
    OK(plugbay_attributes_set_string(attributes, "equation", "i->"));
    HOLDS(y[2] = run("Einsum", one, 1, &attributes), 2);
    OK(plugbay_attributes_set_ints(attributes, "perm", (int64_t[]){1, 0}, 2));
    HOLDS(y[3] = run("Transpose", (const plugbay_tensor *[]){square}, 1, &attributes), 1, 3, 2, 4);
    OK(plugbay_attributes_set_floats(attributes, "value_floats", (double[]){7, 8}, 2));
    HOLDS(y[4] = run("Constant", NULL, 0, &attributes), 7, 8);
    OK(plugbay_attributes_set_tensor(attributes, "value", x));
    HOLDS(y[5] = run("Constant", NULL, 0, &attributes), -2, 4);
    // One step of one unit: Relu(3 × 3), where the default would be Tanh.
    OK(plugbay_attributes_set_strings(attributes, "activations", STRINGS("Relu")));
    OK(plugbay_attributes_set_int(attributes, "hidden_size", 1));
    HOLDS(y[6] = run("RNN", (const plugbay_tensor *[]){cube, cube, cube}, 3, &attributes), 9);

    for (size_t i = 0; i < COUNT(y); i++) plugbay_tensor_free(y[i]);
    plugbay_attributes_free(attributes);
    plugbay_tensor_free(square);
    plugbay_tensor_free(cube);
    plugbay_tensor_free(x);
}

static void ops_take_absent_inputs_and_give_several_outputs(void) {
    plugbay_attributes *attributes;
    plugbay_tensor *x = vector(cpu, FLOATS(1, 5)), *most, *clipped, *halves[2];
    OK(plugbay_tensor_new(cpu, F32, 0, NULL, (float[]){3}, 4, &most));
    const plugbay_tensor *inputs[] = {x, NULL, most};
    OK(plugbay_device_call(cpu, "Clip", inputs, 3, NULL, &clipped, 1));
    HOLDS(clipped, 1, 3);

    OK(plugbay_attributes_new(&attributes));
    OK(plugbay_attributes_set_int(attributes, "num_outputs", 2));
    FAILS(plugbay_device_call(cpu, "Splat", inputs, 1, NULL, halves, 2), UNIMPLEMENTED, "Splat");
    CHECK(!halves[0] && !halves[1]);
    FAILS(plugbay_device_call(cpu, "Abs", inputs, 1, attributes, halves, 1), UNIMPLEMENTED,
          "num_outputs");
    FAILS(plugbay_device_call(cpu, "Add", inputs, 2, NULL, halves, 1), INVALID_ARGUMENT, "Add");
    FAILS(plugbay_device_call(cpu, "Abs", inputs, 1, NULL, halves, 0), INVALID_ARGUMENT, "output");
    OK(plugbay_device_call(cpu, "Split", inputs, 1, attributes, halves, 2));
    HOLDS(halves[0], 1);
    HOLDS(halves[1], 5);
    plugbay_tensor *all[] = {x, most, clipped, halves[0], halves[1]};
    for (size_t i = 0; i < COUNT(all); i++) plugbay_tensor_free(all[i]);
    plugbay_attributes_free(attributes);
}

int main(void) {
    plugbay_runtime *runtime = with_queue(STRINGS("kernels", "Add,Gather"));
    cpu = opened(runtime, "cpu"), queue = opened(runtime, "queue");
    plugbay_runtime_free(runtime);
    a_tensor_is_a_copy_that_describes_itself();
    tensors_pass_between_devices_and_streams();
    a_late_fault_is_the_error_of_the_read();
    every_kind_of_attribute_reaches_its_op();
    ops_take_absent_inputs_and_give_several_outputs();
    plugbay_device_free(cpu);
    plugbay_device_free(queue);
}
