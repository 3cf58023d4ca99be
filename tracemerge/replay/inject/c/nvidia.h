/* The parts of the binary interfaces of the CUDA driver and CUPTI that replay uses.
 *
 * They are declared here, and looked up at run time, so that building needs neither NVIDIA's headers nor its libraries.
 * Every handle is a `void *`, and every call returns 0 for success.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ATTRIBUTE_ACCESS_WINDOW = 1, ATTRIBUTE_COOPERATIVE = 2, ATTRIBUTE_CLUSTER = 4, ATTRIBUTE_CLUSTER_POLICY = 5 };
enum { ATTRIBUTE_CARVEOUT = 14 };
enum { NODE_KERNEL, NODE_MEMCPY, NODE_MEMSET, NODE_HOST, NODE_GRAPH, NODE_MEMORY_ALLOCATION = 10 };
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, MEMORY_UNIFIED = 4, POINTER_MEMORY_TYPE = 2, POINTER_DEVICE = 9 };
enum { ACTIVITY_MEMCPY = 1, ACTIVITY_MEMSET = 2, ACTIVITY_KERNEL = 10 };
enum { DEVICE_MULTIPROCESSORS = 16, DEVICE_L2_BYTES = 38 };
enum { DOMAIN_DRIVER = 1, DOMAIN_RESOURCE = 3, MODULE_LOADED = 6 };
enum { STREAM_NON_BLOCKING = 1, CAPTURE_RELAXED = 2, EXTRA_BUFFER = 1, EXTRA_SIZE = 2 };

typedef struct { int id; uint64_t value[8]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared_bytes; } Shape;
typedef struct { Shape shape; void *stream; Attribute *attributes; unsigned count; } LaunchConfig;
typedef struct { void *function; Shape shape; void **arguments, **extra, *kernel, *context; } KernelNode;
typedef struct { uint64_t address; size_t pitch; unsigned value, element_bytes; size_t width, height; } Memset;
typedef struct { size_t offset[4]; int type; void *host; uint64_t address; void *array[2]; size_t pitch[2]; } CopyEnd;
typedef struct { CopyEnd from, to; size_t extent[3]; } Memcpy;

typedef struct {
    int exiting;
    const char *name;
    const void *arguments;
    const int *status;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *scratch;
    uint32_t correlation;
} Call;

/* Later versions of these records only add fields at the end. */
typedef struct {
    uint32_t kind, unused[3];
    uint64_t start_ns, end_ns, completed_ns;
    uint32_t device, context, stream, grid[3], block[3], memory[4], correlation;
    int64_t grid_id;
    const char *name;
} KernelRecord;
typedef struct { uint32_t kind, unused[3]; uint64_t start_ns, end_ns; uint32_t device, context, stream, correlation; }
    TransferRecord;

typedef struct {
    void *context, *stream;
    const struct { uint32_t id; size_t bytes; const char *cubin; } *module;
} Resource;

#define DRIVER_CALLS(X) \
    X(cuGetErrorName, int, const char **) \
    X(cuDeviceGetUuid_v2, unsigned char *, int) \
    X(cuDeviceGetAttribute, int *, int, int) \
    X(cuCtxGetDevice, int *) \
    X(cuCtxSetCurrent, void *) \
    X(cuCtxSynchronize, void) \
    X(cuMemGetInfo_v2, size_t *, size_t *) \
    X(cuMemAlloc_v2, uint64_t *, size_t) \
    X(cuMemFree_v2, uint64_t) \
    X(cuMemGetAddressRange_v2, uint64_t *, size_t *, uint64_t) \
    X(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
    X(cuModuleGetGlobal_v2, uint64_t *, size_t *, void *, const char *) \
    X(cuFuncGetModule, void **, void *) \
    X(cuKernelGetFunction, void **, void *) \
    X(cuPointerGetAttribute, void *, int, uint64_t) \
    X(cuModuleLoadData, void **, const void *) \
    X(cuModuleGetFunction, void **, void *, const char *) \
    X(cuFuncGetName, const char **, void *) \
    X(cuFuncGetParamInfo, void *, size_t, size_t *, size_t *) \
    X(cuKernelGetName, const char **, void *) \
    X(cuKernelGetParamInfo, void *, size_t, size_t *, size_t *) \
    X(cuLaunchKernelEx, const LaunchConfig *, void *, void **, void **) \
    X(cuMemsetD2D8Async, uint64_t, size_t, unsigned char, size_t, size_t, void *) \
    X(cuMemsetD2D16Async, uint64_t, size_t, unsigned short, size_t, size_t, void *) \
    X(cuMemsetD2D32Async, uint64_t, size_t, unsigned, size_t, size_t, void *) \
    X(cuMemcpy3DAsync_v2, const Memcpy *, void *) \
    X(cuStreamCreate, void **, unsigned) \
    X(cuStreamBeginCapture_v2, void *, int) \
    X(cuStreamEndCapture, void *, void **) \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long) \
    X(cuGraphUpload, void *, void *) \
    X(cuGraphLaunch, void *, void *) \
    X(cuGraphDestroy, void *) \
    X(cuGraphExecDestroy, void *) \
    X(cuGraphGetNodes, void *, void **, size_t *) \
    X(cuGraphGetEdges_v2, void *, void **, void **, uint64_t *, size_t *) \
    X(cuGraphNodeGetType, void *, int *) \
    X(cuGraphKernelNodeGetParams_v2, void *, KernelNode *) \
    X(cuGraphKernelNodeGetAttribute, void *, int, void *) \
    X(cuGraphMemsetNodeGetParams, void *, Memset *) \
    X(cuGraphMemcpyNodeGetParams, void *, Memcpy *) \
    X(cuGraphChildGraphNodeGetGraph, void *, void **)

#define CUPTI_CALLS(X) \
    X(cuptiGetResultString, int, const char **) \
    X(cuptiSubscribe, void **, void (*)(void *, int, uint32_t, const Call *), void *) \
    X(cuptiEnableDomain, uint32_t, void *, int) \
    X(cuptiEnableCallback, uint32_t, void *, int, uint32_t) \
    X(cuptiActivityRegisterCallbacks, void (*)(uint8_t **, size_t *, size_t *), \
      void (*)(void *, uint32_t, uint8_t *, size_t, size_t)) \
    X(cuptiActivityEnable, int) \
    X(cuptiActivityDisable, int) \
    X(cuptiActivityFlushAll, uint32_t) \
    X(cuptiActivityGetNextRecord, uint8_t *, size_t, void **)

#define DECLARE(name, ...) extern int (*name)(__VA_ARGS__);
DRIVER_CALLS(DECLARE) CUPTI_CALLS(DECLARE)

/* Look the calls up. If that fails, the supervisor has been told why. */
bool nvidia_load(void);
const char *driver_error(int status);
const char *cupti_error(int status);
