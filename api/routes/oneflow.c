/* /oneflow/: OneFlow's quantization modules, under its own argument names and defaults. Nothing is stored. */
#include "core/dialects/oneflow.h"

#include "api/routes/routes.h"

static const char *const formula_names[] = {"google", "cambricon", NULL}; /* In qd_oneflow_formula's order. */

enum { SCHEME_SYMMETRIC, SCHEME_AFFINE };
static const char *const scheme_names[] = {"symmetric", "affine", NULL};

/* The modules share this struct. The table of fields of each names the members that it uses. */
typedef struct module_args {
    qd_tensor_arg input;
    qd_int_arg quantization_formula, quantization_bit, quantization_scheme;
    qd_tensor_arg scale, zero_point;
    qd_bool_arg per_layer_quantization;
    qd_tensor_arg current_train_step, moving_max, moving_min;
    qd_bool_arg training;
    qd_int_arg stop_update_after_iters;
    qd_number_arg momentum;
} module_args;

static const qd_field module_fields[] = {
    {QD_FIELD(module_args, input, TENSOR), .required = true, .main = true, .help = "The numbers."},
    {QD_FIELD(module_args, quantization_formula, CHOICE), .choices = formula_names, .exact_case = true,
     .fallback = "google", .help = "Under cambricon the scale is a power of two, and `scale` is its exponent."},
    {QD_FIELD(module_args, quantization_bit, INT), .min = 2, .max = 8, .fallback = "8", .help = "The width of a code."},
    {QD_FIELD(module_args, quantization_scheme, CHOICE), .choices = scheme_names, .exact_case = true,
     .fallback = "symmetric", .help = "Signed codes, or unsigned ones with a zero point; cambricon ignores it."},
    {0},
};

static qd_oneflow_scheme scheme_from(const module_args *args)
{
    return (qd_oneflow_scheme){
        .formula = (qd_oneflow_formula)args->quantization_formula.value,
        .bits = (int)args->quantization_bit.value,
        .affine = args->quantization_scheme.value == SCHEME_AFFINE,
    };
}

static void put_scales(qd_value *reply, const qd_oneflow_scales *scales)
{
    qd_put_tensor(reply, "scale", &scales->scale);
    qd_put_tensor(reply, "zero_point", &scales->zero_point);
}

/* quantization and fake_quantization */

static const qd_field rounding_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = module_fields},
    {QD_FIELD(module_args, scale, FLOATS), .required = true,
     .help = "One number, or one for each index along dimension 0."},
    {QD_FIELD(module_args, zero_point, FLOATS), .required = true,
     .help = "One number for each scale; only the affine scheme uses it."},
    {0},
};

static qd_status handle_rounding(qd_call *call, const void *arguments, qd_error *err)
{
    const module_args *args = arguments;
    const bool *keep_codes = call->route->variant;
    const qd_oneflow_scheme scheme = scheme_from(args);
    const qd_oneflow_scales scales = {args->scale.value, args->zero_point.value};
    qd_tensor output;
    QD_TRY(qd_oneflow_quantize(&call->context, &args->input.value, &scheme, &scales, *keep_codes, &output, err));
    qd_put_tensor(call->reply, "output", &output);
    return QD_OK;
}

/* min_max_observer */

static const qd_field observer_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = module_fields},
    {QD_FIELD(module_args, per_layer_quantization, BOOL), .fallback = "true",
     .help = "False gives a scale for each index along dimension 0."},
    {0},
};

static qd_status handle_observer(qd_call *call, const void *arguments, qd_error *err)
{
    const module_args *args = arguments;
    const qd_oneflow_scheme scheme = scheme_from(args);
    qd_oneflow_scales scales;
    QD_TRY(qd_oneflow_min_max_observer(&call->context, &args->input.value, &scheme, args->per_layer_quantization.value,
                                       &scales, err));
    put_scales(call->reply, &scales);
    return QD_OK;
}

/* moving_average_min_max_observer */

static const qd_field average_fields[] = {
    {.type = QD_FIELD_GROUP, .fields = module_fields},
    {QD_FIELD(module_args, current_train_step, CODES), .required = true, .help = "The step's number, one integer."},
    {QD_FIELD(module_args, moving_max, FLOATS), .fallback = "0",
     .help = "The last reply's `moving_max`; 0 starts afresh."},
    {QD_FIELD(module_args, moving_min, FLOATS), .fallback = "0",
     .help = "The last reply's `moving_min`; 0 starts afresh."},
    {QD_FIELD(module_args, training, BOOL), .fallback = "true", .help = "False leaves the averages as they are."},
    {QD_FIELD(module_args, stop_update_after_iters, INT), .fallback = "1",
     .help = "The last step that moves the averages, at least 1."},
    {QD_FIELD(module_args, momentum, FLOAT), .fallback = "0.95", .help = "The weight of the old average."},
    {0},
};

static qd_status handle_average(qd_call *call, const void *arguments, qd_error *err)
{
    const module_args *args = arguments;
    const qd_oneflow_scheme scheme = scheme_from(args);
    const qd_oneflow_schedule schedule = {
        .training = args->training.value,
        .current_train_step = args->current_train_step.value,
        .stop_update_after_iters = args->stop_update_after_iters.value,
        .momentum = (float)args->momentum.value,
    };
    qd_oneflow_average average = {args->moving_max.value, args->moving_min.value};
    qd_oneflow_scales scales;
    QD_TRY(qd_oneflow_moving_average_observer(&call->context, &args->input.value, &scheme, &schedule, &average, &scales,
                                              err));
    put_scales(call->reply, &scales);
    qd_put_tensor(call->reply, "moving_max", &average.moving_max);
    qd_put_tensor(call->reply, "moving_min", &average.moving_min);
    return QD_OK;
}

#define MODULE(module, field_list, handler)                                                                            \
    .methods = QD_POST | QD_PUT, .path = "/oneflow/" module, .access = QD_READS_NOTHING, .flags = QD_ROUTE_TENSORS,    \
    .fields = (field_list), .args_size = sizeof(module_args), .handle = (handler)

const qd_route qd_oneflow_routes[] = {
    {MODULE("quantization", rounding_fields, handle_rounding), .variant = &(const bool){true},
     .summary = "Turn numbers into codes, as OneFlow does"},
    {MODULE("fake_quantization", rounding_fields, handle_rounding), .variant = &(const bool){false},
     .summary = "Round numbers to their codes' values, as OneFlow does"},
    {MODULE("min_max_observer", observer_fields, handle_observer),
     .summary = "Derive a scale and zero point from a tensor's extremes, as OneFlow does"},
    {MODULE("moving_average_min_max_observer", average_fields, handle_average),
     .summary = "Derive a scale and zero point from moving averages of extremes, as OneFlow does"},
    {0},
};
