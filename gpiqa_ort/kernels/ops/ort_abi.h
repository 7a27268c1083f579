/* The part of ONNX Runtime's C ABI that the ops use; its wheel ships no header.
 *
 * The API is an append-only function table, so one build loads in every later release.
 * tests/c/check_abi.c compares each index and offset here with the official header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define ABI_VERSION 24 /* the first version that reads a tensor's shape without an allocation */
#define ABI_CUSTOM_OP_VERSION 17 /* the version whose fields AbiCustomOp declares */

/* X(index in OrtApi, name, return type, parameters). A returned pointer is a status: NULL is OK. */
#define ABI_FUNCTIONS(X)                                                                  \
    X(0, CreateStatus, void *, (int code, const char *message))                          \
    X(26, CreateCustomOpDomain, void *, (const char *name, void **domain))               \
    X(27, CustomOpDomain_Add, void *, (void *domain, const void *op))                    \
    X(28, AddCustomOpDomain, void *, (void *options, void *domain))                      \
    X(51, GetTensorMutableData, void *, (const void *value, void **data))                \
    X(85, KernelInfoGetAttribute_float, void *, (const void *, const char *, float *))   \
    X(86, KernelInfoGetAttribute_int64, void *, (const void *, const char *, int64_t *)) \
    X(88, KernelContext_GetInputCount, void *, (const void *context, size_t *count))     \
    X(90, KernelContext_GetInput, void *, (const void *, size_t index, const void **))   \
    X(91, KernelContext_GetOutput, void *,                                               \
      (void *context, size_t index, const int64_t *shape, size_t rank, void **value))     \
    X(93, ReleaseStatus, void, (void *status))                                           \
    X(249, KernelInfoGetConstantInput_tensor, void *,                                     \
      (const void *info, size_t index, int *is_constant, const void **value))             \
    X(274, KernelContext_ParallelFor, void *,                                            \
      (const void *context, void (*task)(void *, size_t), size_t task_count, size_t batch_count, \
       void *task_context))                                                               \
    X(414, GetTensorElementTypeAndShapeDataReference, void *,                             \
      (const void *value, int *element_type, const int64_t **shape, size_t *rank))

enum { ABI_FAIL = 1, ABI_INVALID_ARGUMENT = 2 };
enum { ABI_FLOAT = 1, ABI_UINT8 = 2, ABI_INT32 = 6, ABI_DOUBLE = 11, ABI_UINT32 = 12 };
enum { ABI_REQUIRED = 0, ABI_OPTIONAL = 1, ABI_DEFAULT_MEMORY = 0 };

typedef void (*AbiFunction)(void);

typedef struct {
    const AbiFunction *(*GetApi)(uint32_t version);
} AbiBase;

typedef struct AbiCustomOp AbiCustomOp;
struct AbiCustomOp {
    uint32_t version;
    AbiFunction CreateKernel;
    const char *(*GetName)(const AbiCustomOp *);
    const char *(*GetExecutionProviderType)(const AbiCustomOp *);
    int (*GetInputType)(const AbiCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const AbiCustomOp *);
    int (*GetOutputType)(const AbiCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const AbiCustomOp *);
    AbiFunction KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const AbiCustomOp *, size_t);
    int (*GetOutputCharacteristic)(const AbiCustomOp *, size_t);
    int (*GetInputMemoryType)(const AbiCustomOp *, size_t);
    AbiFunction variadic_callbacks[4];
    void *(*CreateKernelV2)(const AbiCustomOp *, const AbiFunction *api, const void *info, void **);
    void *(*KernelComputeV2)(void *kernel, void *context);
    AbiFunction InferOutputShapeFn;
    int (*GetStartVersion)(const AbiCustomOp *);
    int (*GetEndVersion)(const AbiCustomOp *);
};
