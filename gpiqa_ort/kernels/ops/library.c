/* The library's exported functions, and the ONNX Runtime callbacks that all ops share. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "op_context.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define DECLARE_FUNCTION(index, name, return_type, parameters) \
    enum { name##_index = index };                             \
    typedef return_type(*name##_type) parameters;
ABI_FUNCTIONS(DECLARE_FUNCTION)
#define ORT(api, name) ((name##_type)(api)[name##_index])

/* The state of one graph node. */
typedef struct OpKernel {
    const OpDefinition *op;
    const AbiFunction *api;
    const KernelTable *kernels;
    Attribute attributes[MAX_ATTRIBUTES];
    /* Initializers are read once, which saves three API calls for each one in each run. */
    Tensor constant_inputs[MAX_INPUTS];
} OpKernel;

static void *create_error_status(const AbiFunction *api, const OpDefinition *op, const char *reason,
                                 const char *attribute_name) {
    char message[256];
    snprintf(message, sizeof message, "gpiqa %s: %s%s", op->name, reason, attribute_name);
    return ORT(api, CreateStatus)(ABI_INVALID_ARGUMENT, message);
}

/* Return false if attribute `name` is out of range, or is missing and not `is_optional`. */
static bool read_attribute(const AbiFunction *api, const void *kernel_info, const char *name,
                           bool is_float, bool is_optional, Attribute *value) {
    int64_t integer = 0;
    void *status = is_float
                       ? ORT(api, KernelInfoGetAttribute_float)(kernel_info, name, &value->as_float)
                       : ORT(api, KernelInfoGetAttribute_int64)(kernel_info, name, &integer);
    if (status) {
        ORT(api, ReleaseStatus)(status);
        return is_optional;
    }
    if (is_float) return isfinite(value->as_float) && value->as_float >= 0;
    value->as_size = (size_t)integer;
    return integer >= 0 && integer <= INT32_MAX;
}

static void *read_tensor(const OpKernel *op_kernel, const void *value, Tensor *tensor) {
    const AbiFunction *api = op_kernel->api;
    int element_type;
    const int64_t *shape;
    void *status = ORT(api, GetTensorElementTypeAndShapeDataReference)(value, &element_type, &shape,
                                                                       &tensor->rank);
    if (status) return status;
    if (tensor->rank > MAX_RANK)
        return create_error_status(api, op_kernel->op, "an input has too many dimensions", "");
    tensor->is_present = true;
    tensor->element_count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        tensor->shape[axis] = shape[axis];
        tensor->element_count *= (size_t)shape[axis];
    }
    return ORT(api, GetTensorMutableData)(value, &tensor->data);
}

static void *read_constant_inputs(OpKernel *op_kernel, const void *kernel_info) {
    void *status = NULL;
    for (size_t i = 0; op_kernel->op->input_types[i] && !status; i++) {
        int is_constant = 0; /* also for an index past the node's inputs */
        const void *value = NULL;
        status = ORT(op_kernel->api, KernelInfoGetConstantInput_tensor)(kernel_info, i,
                                                                        &is_constant, &value);
        if (!status && is_constant)
            status = read_tensor(op_kernel, value, &op_kernel->constant_inputs[i]);
    }
    return status;
}

static void *read_input(const OpKernel *op_kernel, void *ort_context, size_t index,
                        Tensor *tensor) {
    if (op_kernel->constant_inputs[index].is_present) {
        *tensor = op_kernel->constant_inputs[index];
        return NULL;
    }
    const void *value = NULL;
    void *status = ORT(op_kernel->api, KernelContext_GetInput)(ort_context, index, &value);
    return status || !value ? status : read_tensor(op_kernel, value, tensor);
}

static void *create_op_kernel(const AbiCustomOp *abi, const AbiFunction *api,
                              const void *kernel_info, void **result) {
    const OpDefinition *op = (const OpDefinition *)abi;
    OpKernel op_kernel = {.op = op, .api = api};
    Attribute isa;
    if (!read_attribute(api, kernel_info, "isa", false, false, &isa) ||
        !(op_kernel.kernels = get_supported_kernels(isa.as_size)))
        return create_error_status(api, op, "missing or unsupported attribute ", "isa");
    for (size_t i = 0; op->attributes[i].name; i++) {
        const char *name = op->attributes[i].name;
        if (!read_attribute(api, kernel_info, name, op->attributes[i].is_float,
                            op->attributes[i].is_optional, &op_kernel.attributes[i]))
            return create_error_status(api, op, "missing or out-of-range attribute ", name);
    }
    void *status = read_constant_inputs(&op_kernel, kernel_info);
    if (status) return status;
    if (!(*result = malloc(sizeof op_kernel)))
        return create_error_status(api, op, OUT_OF_MEMORY, "");
    *(OpKernel *)*result = op_kernel;
    return NULL;
}

bool allocate_output(OpContext *context, size_t index, const int64_t *shape, size_t rank,
                     void **data) {
    const AbiFunction *api = context->op_kernel->api;
    void *value = NULL;
    context->status =
        ORT(api, KernelContext_GetOutput)(context->ort_context, index, shape, rank, &value);
    if (!context->status && value) context->status = ORT(api, GetTensorMutableData)(value, data);
    return value && !context->status;
}

static void run_parallel_for(ThreadPool *thread_pool, TaskFunction task, void *task_context,
                             size_t task_count) {
    OpContext *context = (OpContext *)thread_pool;
    if (task_count == 1)
        task(task_context, 0);
    else if (task_count && !context->status)
        context->status = ORT(context->op_kernel->api, KernelContext_ParallelFor)(
            context->ort_context, task, task_count, 0, task_context);
}

static void *run_op_kernel(void *opaque_kernel, void *ort_context) {
    const OpKernel *op_kernel = opaque_kernel;
    OpContext context = {.thread_pool = {run_parallel_for},
                         .op_kernel = op_kernel,
                         .ort_context = ort_context,
                         .kernels = op_kernel->kernels,
                         .attributes = op_kernel->attributes};
    size_t input_count = 0;
    context.status = ORT(op_kernel->api, KernelContext_GetInputCount)(ort_context, &input_count);
    for (size_t i = 0; i < min_size(input_count, MAX_INPUTS) && !context.status; i++)
        context.status = read_input(op_kernel, ort_context, i, &context.inputs[i]);
    const char *error_message = context.status ? NULL : op_kernel->op->compute(&context);
    return error_message && !context.status
               ? create_error_status(op_kernel->api, op_kernel->op, error_message, "")
               : context.status;
}

static size_t count_types(const int *types) {
    size_t count = 0;
    while (types[count]) count++;
    return count;
}

#define OP ((const OpDefinition *)abi)
static const char *get_op_name(const AbiCustomOp *abi) { return OP->name; }
static const char *get_provider(const AbiCustomOp *abi) { return "CPUExecutionProvider"; }
static int get_input_type(const AbiCustomOp *abi, size_t i) { return OP->input_types[i]; }
static int get_output_type(const AbiCustomOp *abi, size_t i) { return OP->output_types[i]; }
static size_t get_input_count(const AbiCustomOp *abi) { return count_types(OP->input_types); }
static size_t get_output_count(const AbiCustomOp *abi) { return count_types(OP->output_types); }
static int get_input_memory_type(const AbiCustomOp *abi, size_t i) { return ABI_DEFAULT_MEMORY; }
static int get_start_version(const AbiCustomOp *abi) { return 1; }
static int get_end_version(const AbiCustomOp *abi) { return INT32_MAX; }
static int get_output_characteristic(const AbiCustomOp *abi, size_t i) { return ABI_REQUIRED; }
static int get_input_characteristic(const AbiCustomOp *abi, size_t i) {
    return i < OP->required_input_count ? ABI_REQUIRED : ABI_OPTIONAL;
}

static const AbiCustomOp callbacks = {
    .version = ABI_CUSTOM_OP_VERSION,
    .GetName = get_op_name,
    .GetExecutionProviderType = get_provider,
    .GetInputType = get_input_type,
    .GetInputTypeCount = get_input_count,
    .GetOutputType = get_output_type,
    .GetOutputTypeCount = get_output_count,
    .KernelDestroy = free,
    .GetInputCharacteristic = get_input_characteristic,
    .GetOutputCharacteristic = get_output_characteristic,
    .GetInputMemoryType = get_input_memory_type,
    .CreateKernelV2 = create_op_kernel,
    .KernelComputeV2 = run_op_kernel,
    .GetStartVersion = get_start_version,
    .GetEndVersion = get_end_version,
};

/* The caller holds Python's GIL. The domain must outlive every session, so it is created once. */
EXPORT void *RegisterCustomOps(void *session_options, const AbiBase *api_base) {
    static void *domain;
    const AbiFunction *api = api_base->GetApi(ABI_VERSION);
    if (!api) return ORT(api_base->GetApi(1), CreateStatus)(ABI_FAIL, "ONNX Runtime is too old");
    if (!domain) {
        OpDefinition *ops[] = {&linear_op, &attention_op, &reduce_logits_op, &causal_conv_op,
                               &gated_delta_rule_op};
        void *new_domain, *status = ORT(api, CreateCustomOpDomain)("gpiqa", &new_domain);
        for (size_t i = 0; i < sizeof ops / sizeof *ops && !status; i++) {
            ops[i]->abi = callbacks;
            status = ORT(api, CustomOpDomain_Add)(new_domain, ops[i]);
        }
        if (status) return status;
        domain = new_domain;
    }
    return ORT(api, AddCustomOpDomain)(session_options, domain);
}

/* Return the name of the instruction set that the attribute isa = `index` selects, and set `*nr`.
 * Return NULL if `index` is out of range. */
EXPORT const char *gpiqa_get_instruction_set(size_t index, size_t *nr) {
    const KernelTable *kernels = get_supported_kernels(index);
    if (!kernels) return NULL;
    *nr = kernels->nr;
    return kernels->name;
}

EXPORT size_t gpiqa_get_kv_cache_alignment(void) { return KV_CACHE_ALIGNMENT; }
EXPORT size_t gpiqa_get_state_alignment(void) { return STATE_ALIGNMENT; }
