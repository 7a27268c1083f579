/* Compiles only if ort_abi.h matches ONNX Runtime's official header. */
#include "onnxruntime_c_api.h"
#include "ort_abi.h"

#define ASSERT_SAME_INDEX(index, name, return_type, parameters) \
    _Static_assert(offsetof(OrtApi, name) == index * sizeof(AbiFunction), #name);
ABI_FUNCTIONS(ASSERT_SAME_INDEX)

#define ASSERT_SAME_OFFSET(name) \
    _Static_assert(offsetof(OrtCustomOp, name) == offsetof(AbiCustomOp, name), #name)
ASSERT_SAME_OFFSET(version);
ASSERT_SAME_OFFSET(GetName);
ASSERT_SAME_OFFSET(GetExecutionProviderType);
ASSERT_SAME_OFFSET(GetInputType);
ASSERT_SAME_OFFSET(GetInputTypeCount);
ASSERT_SAME_OFFSET(GetOutputType);
ASSERT_SAME_OFFSET(GetOutputTypeCount);
ASSERT_SAME_OFFSET(KernelDestroy);
ASSERT_SAME_OFFSET(GetInputCharacteristic);
ASSERT_SAME_OFFSET(GetOutputCharacteristic);
ASSERT_SAME_OFFSET(GetInputMemoryType);
ASSERT_SAME_OFFSET(CreateKernelV2);
ASSERT_SAME_OFFSET(KernelComputeV2);
ASSERT_SAME_OFFSET(InferOutputShapeFn);
ASSERT_SAME_OFFSET(GetStartVersion);
ASSERT_SAME_OFFSET(GetEndVersion);
_Static_assert(offsetof(OrtApiBase, GetApi) == offsetof(AbiBase, GetApi), "GetApi");

#define ASSERT_SAME_VALUE(declared, official) \
    _Static_assert((int)declared == (int)official, #declared)
ASSERT_SAME_VALUE(ABI_FAIL, ORT_FAIL);
ASSERT_SAME_VALUE(ABI_INVALID_ARGUMENT, ORT_INVALID_ARGUMENT);
ASSERT_SAME_VALUE(ABI_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
ASSERT_SAME_VALUE(ABI_UINT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
ASSERT_SAME_VALUE(ABI_INT32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
ASSERT_SAME_VALUE(ABI_DOUBLE, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
ASSERT_SAME_VALUE(ABI_UINT32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32);
ASSERT_SAME_VALUE(ABI_REQUIRED, INPUT_OUTPUT_REQUIRED);
ASSERT_SAME_VALUE(ABI_OPTIONAL, INPUT_OUTPUT_OPTIONAL);
ASSERT_SAME_VALUE(ABI_DEFAULT_MEMORY, OrtMemTypeDefault);
