// Models, plans and tensor files. model.onnx computes y = x × scale, where x is float32[n, 2] and
// scale is an optional input that is 3 by default. NumPy wrote inputs.npz, and reads outputs.npz.

#include "check.h"

#include <pthread.h>

static plugbay_files *files;
static plugbay_device *cpu, *queue;
static plugbay_model *model;
static plugbay_tensors *inputs;

static void a_model_declares_its_inputs_and_outputs(void) {
    plugbay_list *required, *optional, *outputs;
    OK(plugbay_model_inputs(model, &required));
    OK(plugbay_model_optional_inputs(model, &optional));
    OK(plugbay_model_outputs(model, &outputs));
    const plugbay_value_info *x = plugbay_list_value(required, 0);
    CHECK(plugbay_list_count(required) == 1 && x->struct_size == sizeof *x);
    CHECK(x->dtype.code == PLUGBAY_DTYPE_FLOAT && x->dtype.bits == 32);
    CHECK(x->rank == 2 && x->shape[0] == -1 && x->shape[1] == 2);
    SAME(x->name, "x");
    SAME(x->dimension_names[0], "n");
    SAME(x->dimension_names[1], "");
    SAME(plugbay_list_name(optional, 0), "scale");
    CHECK(plugbay_list_value(optional, 0)->rank == 0);
    const plugbay_value_info *y = plugbay_list_value(outputs, 0);
    CHECK(y->rank == -1 && y->dtype.bits == 0);
    plugbay_list_free(required);
    plugbay_list_free(optional);
    plugbay_list_free(outputs);
}

static void a_model_from_bytes_keeps_nothing_of_them_and_has_its_metadata(void) {
    plugbay_bytes *content;
    plugbay_model *copy;
    plugbay_list *properties;
    plugbay_plan *plan;
    plugbay_tensors *outputs;
    OK(plugbay_files_read(files, "model.onnx", &content));
    const void *data = plugbay_bytes_data(content);
    FAILS(plugbay_model_from_bytes(data, 20, &copy), DATA_LOSS, "cut off");
    FAILS(plugbay_model_from_bytes(NULL, 0, &copy), INVALID_ARGUMENT, "empty");
    OK(plugbay_model_from_bytes(data, plugbay_bytes_size(content), &copy));
    plugbay_bytes_free(content);
    OK(plugbay_model_metadata(copy, &properties));
    OK(plugbay_plan_new(copy, cpu, 0, NULL, &plan));
    plugbay_model_free(copy);
    const plugbay_metadata_info *unit = plugbay_list_metadata(properties, 0);
    CHECK(plugbay_list_count(properties) == 1 && unit->struct_size == sizeof *unit);
    SAME(unit->key, "unit");
    CHECK(unit->value_size == 7 && !memcmp(unit->value, "metre\0s", 8));
    OK(plugbay_plan_run(plan, inputs, NULL, &outputs));
    HOLDS(plugbay_tensors_find(outputs, "y"), 3, 6, 9, 12);
    plugbay_tensors_free(outputs);
    plugbay_plan_free(plan);
    plugbay_list_free(properties);
}

static void *run_often(void *plan) {
    for (int run = 0; run < 5; run++) {
        plugbay_tensors *outputs;
        OK(plugbay_plan_run(plan, inputs, NULL, &outputs));
        HOLDS(plugbay_tensors_find(outputs, "y"), 3, 6, 9, 12);
        plugbay_tensors_free(outputs);
    }
    return NULL;
}

static void threads_share_a_plan_that_may_fall_back(void) {
    plugbay_plan *plan;
    pthread_t threads[3];
    FAILS(plugbay_plan_new(model, queue, PLUGBAY_PLAN_STRICT, NULL, &plan), UNIMPLEMENTED, "Mul");
    FAILS(plugbay_plan_new(model, queue, 1 << 30, NULL, &plan), INVALID_ARGUMENT, "flag");
    OK(plugbay_plan_new(model, queue, 0, NULL, &plan));
    CHECK(plugbay_plan_fallbacks(plan) == 1);
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, run_often, plan));
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(!pthread_join(threads[i], NULL));
    plugbay_plan_free(plan);
}

// In float16, 1 + 2⁻⁹ is exact and 1 + 2⁻¹² is 1. In bfloat16 both are 1.
static void a_plan_has_the_precision_that_its_flag_names(plugbay_runtime *runtime) {
    const float x[] = {1 + 0x1p-9f, 1 + 0x1p-12f};
    const int64_t shape[] = {1, 2};
    const uint32_t flags[] = {0, PLUGBAY_PLAN_FLOAT16, PLUGBAY_PLAN_BFLOAT16};
    plugbay_plan *plan;
    plugbay_tensor *tensor;
    plugbay_tensors *given, *outputs;
    OK(plugbay_runtime_load_plugin(runtime, getenv("TYPED"),
                                   STRINGS("floats", "float16,bfloat16,float32")));
    plugbay_device *typed = opened(runtime, "typed");
    OK(plugbay_tensor_new(cpu, (PlugbayDType)PLUGBAY_F32, 2, shape, x, sizeof x, &tensor));
    OK(plugbay_tensors_new(&given));
    OK(plugbay_tensors_set(given, "x", tensor));
    for (size_t i = 0; i < COUNT(flags); i++) {
        OK(plugbay_plan_new(model, typed, flags[i] | PLUGBAY_PLAN_STRICT, NULL, &plan));
        OK(plugbay_plan_run(plan, given, NULL, &outputs));
        HOLDS(plugbay_tensors_find(outputs, "y"), i < 2 ? 3 * x[0] : 3, i < 1 ? 3 * x[1] : 3);
        plugbay_tensors_free(outputs);
        plugbay_plan_free(plan);
    }
    FAILS(plugbay_plan_new(model, typed, flags[1] | flags[2], NULL, &plan), INVALID_ARGUMENT,
          "not both");
    plugbay_tensors_free(given);
    plugbay_tensor_free(tensor);
    plugbay_device_free(typed);
}

static void set_scale(float value) {
    plugbay_tensor *scale;
    OK(plugbay_tensor_new(cpu, (PlugbayDType)PLUGBAY_F32, 0, NULL, &value, 4, &scale));
    OK(plugbay_tensors_set(inputs, "scale", scale));
    plugbay_tensor_free(scale);
}

static void a_plan_outlives_its_model_and_takes_optional_inputs(void) {
    plugbay_plan *plan;
    plugbay_tensors *none, *outputs;
    plugbay_cancellation *flag;
    FAILS(plugbay_plan_new(model, cpu, 0, STRINGS("scales"), &plan), INVALID_ARGUMENT, "scales");
    OK(plugbay_plan_new(model, cpu, PLUGBAY_PLAN_STRICT, STRINGS("scale"), &plan));
    plugbay_model_free(model);
    CHECK(plugbay_plan_fallbacks(plan) == 0);
    FAILS(plugbay_plan_run(plan, inputs, NULL, &outputs), INVALID_ARGUMENT, "scale");
    OK(plugbay_tensors_new(&none));
    FAILS(plugbay_plan_run(plan, none, NULL, &outputs), INVALID_ARGUMENT, "x");
    plugbay_tensors_free(none);

    const plugbay_tensor *x = plugbay_tensors_at(inputs, 0);
    const char *name = plugbay_tensors_name(inputs, 0);
    set_scale(5);
    set_scale(10);
    OK(plugbay_tensors_set(inputs, "scale", plugbay_tensors_at(inputs, 1)));
    CHECK(plugbay_tensors_count(inputs) == 2 && plugbay_tensor_rank(x) == 2);
    SAME(name, "x");
    CHECK(!plugbay_tensors_at(inputs, 2) && !plugbay_tensors_name(inputs, 2));
    CHECK(!plugbay_tensors_find(inputs, "y") && !plugbay_tensors_find(inputs, NULL));

    OK(plugbay_cancellation_new(&flag));
    OK(plugbay_plan_run(plan, inputs, flag, &outputs));
    OK(plugbay_tensors_save(files, "outputs.npz", outputs));
    plugbay_tensors_free(outputs);
    plugbay_cancellation_cancel(flag);
    FAILS(plugbay_plan_run(plan, inputs, flag, &outputs), CANCELLED, "cancelled");
    plugbay_cancellation_free(flag);
    plugbay_plan_free(plan);
}

int main(void) {
    plugbay_runtime *runtime = with_queue(NULL);
    cpu = opened(runtime, "cpu"), queue = opened(runtime, "queue");
    OK(plugbay_files_new(runtime, &files));
    FAILS(plugbay_model_load(files, "absent.onnx", &model), NOT_FOUND, "absent.onnx");
    FAILS(plugbay_model_load(files, "inputs.npz", &model), INVALID_ARGUMENT, "inputs.npz");
    FAILS(plugbay_tensors_load(files, "model.onnx", cpu, &inputs), INVALID_ARGUMENT, "model.onnx");
    OK(plugbay_model_load(files, "model.onnx", &model));
    OK(plugbay_tensors_load(files, "inputs.npz", cpu, &inputs));

    a_plan_has_the_precision_that_its_flag_names(runtime);
    plugbay_runtime_free(runtime);
    a_model_declares_its_inputs_and_outputs();
    a_model_from_bytes_keeps_nothing_of_them_and_has_its_metadata();
    threads_share_a_plan_that_may_fall_back();
    a_plan_outlives_its_model_and_takes_optional_inputs();
    plugbay_tensors_free(inputs);
    plugbay_files_free(files);
    plugbay_device_free(cpu);
    plugbay_device_free(queue);
}
