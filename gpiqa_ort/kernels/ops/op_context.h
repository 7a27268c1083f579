/* The interface between library.c and the custom ops, which hides ONNX Runtime's API. */
#pragma once

#include "../cpu/kernels.h"
#include "ort_abi.h"

#define MAX_RANK 4
#define MAX_INPUTS 8
#define MAX_OUTPUTS 3
#define MAX_ATTRIBUTES 12

typedef struct {
    bool is_present;
    size_t rank, element_count;
    int64_t shape[MAX_RANK];
    void *data;
} Tensor;

/* library.c validates both: as_size is in [0, 2^31), and as_float is finite and non-negative. */
typedef union {
    size_t as_size;
    float as_float;
} Attribute;

/* The state of one invocation of an op. */
typedef struct {
    ThreadPool thread_pool; /* the first member, so a pointer to it casts to OpContext * */
    const struct OpKernel *op_kernel;
    void *ort_context, *status;
    const KernelTable *kernels;
    const Attribute *attributes;
    Tensor inputs[MAX_INPUTS];
} OpContext;

typedef struct {
    AbiCustomOp abi; /* the first member, so a pointer to it casts to OpDefinition * */
    const char *name;
    size_t required_input_count;
    int input_types[MAX_INPUTS + 1], output_types[MAX_OUTPUTS + 1]; /* zero-terminated */
    struct {
        const char *name;
        bool is_float;
        bool is_optional; /* 0 if absent */
    } attributes[MAX_ATTRIBUTES + 1];
    /* Returns NULL on success, and otherwise an error message. */
    const char *(*compute)(OpContext *);
} OpDefinition;

extern OpDefinition linear_op, attention_op, reduce_logits_op, causal_conv_op, gated_delta_rule_op;

/* Allocate output `index` and set `*data`. On failure, set context->status and return false. */
bool allocate_output(OpContext *context, size_t index, const int64_t *shape, size_t rank,
                     void **data);

static inline size_t get_last_dimension(const Tensor *tensor) {
    return tensor->rank ? (size_t)tensor->shape[tensor->rank - 1] : 0;
}

#define OUT_OF_MEMORY "out of memory"
#define REQUIRE(condition, error_message) \
    if (!(condition)) return error_message
