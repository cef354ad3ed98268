// Runs a classifier through libplugbay, and prints the likeliest class of each row.

#include <plugbay_embed.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

// A call returns an error or null, and every `_free` takes null, so one exit serves all paths.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        if ((error = (call))) goto done;                                                           \
    } while (0)

static void log_to_stderr(void *user, uint32_t level, const char *message) {
    (void)user, (void)level;
    fprintf(stderr, "classify: %s\n", message);
}

// Runs the model at `uri` on the first tensor in the file `input`.
static PlugbayError *run_model(const plugbay_files *files, const plugbay_device *device,
                               const char *uri, const char *input, plugbay_tensors **outputs) {
    PlugbayError *error = NULL;
    plugbay_model *model = NULL;
    plugbay_plan *plan = NULL;
    plugbay_list *declared = NULL;
    plugbay_tensors *loaded = NULL, *inputs = NULL;

    TRY(plugbay_model_load(files, uri, &model));
    TRY(plugbay_model_inputs(model, &declared));
    // A server would keep the plan, and run it from all its threads.
    TRY(plugbay_plan_new(model, device, 0, NULL, &plan));

    TRY(plugbay_tensors_load(files, input, device, &loaded));
    TRY(plugbay_tensors_new(&inputs));
    TRY(plugbay_tensors_set(inputs, plugbay_list_name(declared, 0), plugbay_tensors_at(loaded, 0)));
    TRY(plugbay_plan_run(plan, inputs, NULL, outputs));
done:
    plugbay_tensors_free(inputs);
    plugbay_tensors_free(loaded);
    plugbay_list_free(declared);
    plugbay_plan_free(plan);
    plugbay_model_free(model);
    return error;
}

// Finds the best of each row's scores on their device, and brings only those to the host.
static PlugbayError *print_best(const plugbay_device *device, const plugbay_tensor *scores) {
    PlugbayError *error = NULL;
    plugbay_tensor *k = NULL, *best[2] = {NULL, NULL};
    const size_t rows = plugbay_tensor_rank(scores) ? (size_t)plugbay_tensor_shape(scores)[0] : 0;
    float *values = calloc(rows, sizeof *values);
    int64_t *classes = calloc(rows, sizeof *classes);

    const int64_t one = 1;
    TRY(plugbay_tensor_new(device, (PlugbayDType)PLUGBAY_I64, 1, &one, &one, sizeof one, &k));
    const plugbay_tensor *inputs[] = {scores, k};
    TRY(plugbay_device_call(device, "TopK", inputs, 2, NULL, best, 2));
    TRY(plugbay_tensor_read(best[0], values, rows * sizeof *values));
    TRY(plugbay_tensor_read(best[1], classes, rows * sizeof *classes));
    for (size_t row = 0; row < rows; row++)
        printf("row %zu: class %" PRId64 " (%.2f)\n", row, classes[row], values[row]);
done:
    free(classes);
    free(values);
    plugbay_tensor_free(best[1]);
    plugbay_tensor_free(best[0]);
    plugbay_tensor_free(k);
    return error;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: classify MODEL INPUT DEVICE\n");
        return 2;
    }
    PlugbayError *error = NULL;
    plugbay_runtime *runtime = NULL;
    plugbay_files *files = NULL;
    plugbay_device *device = NULL;
    plugbay_tensors *outputs = NULL;

    TRY(plugbay_set_logger(PLUGBAY_LOG_WARNING, log_to_stderr, NULL));
    TRY(plugbay_runtime_new(NULL, &runtime));
    TRY(plugbay_files_new(runtime, &files));
    TRY(plugbay_device_open(runtime, argv[3], &device));
    TRY(run_model(files, device, argv[1], argv[2], &outputs));
    TRY(print_best(device, plugbay_tensors_at(outputs, plugbay_tensors_count(outputs) - 1)));
done:
    plugbay_tensors_free(outputs);
    plugbay_device_free(device);
    plugbay_files_free(files);
    plugbay_runtime_free(runtime);
    if (!error) return 0;
    fprintf(stderr, "classify: %s\n", error->message.data);
    plugbay_error_free(error);
    return 1;
}
