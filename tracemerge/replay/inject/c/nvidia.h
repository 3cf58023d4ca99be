/* The parts of the binary interfaces of the CUDA driver and CUPTI that replay uses.
 *
 * They are declared here, and looked up at run time, so that building needs neither NVIDIA's headers nor its libraries.
 * Every handle is a `void *`, and every call returns 0 for success. The tests check all of this file against NVIDIA's
 * headers for CUDA 12 and 13.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    ATTRIBUTE_ACCESS_WINDOW = 1,
    ATTRIBUTE_COOPERATIVE = 2,
    ATTRIBUTE_CLUSTER = 4,
    ATTRIBUTE_CLUSTER_POLICY = 5,
    ATTRIBUTE_PREFERRED_CLUSTER = 11,
    ATTRIBUTE_CARVEOUT = 14,
    ATTRIBUTE_PORTABLE_CLUSTER = 17,
    ATTRIBUTE_SHARED_MEMORY_MODE = 18,
};
enum {
    NODE_KERNEL = 0,
    NODE_MEMCPY = 1,
    NODE_MEMSET = 2,
    NODE_HOST = 3,
    NODE_GRAPH = 4,
    NODE_EMPTY = 5,
    NODE_EVENT_WAIT = 6,
    NODE_EVENT_RECORD = 7,
    NODE_MEMORY_ALLOCATION = 10,
    NODE_MEMORY_FREE = 11,
};
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, MEMORY_UNIFIED = 4 };
enum { POINTER_MEMORY_TYPE = 2, POINTER_DEVICE = 9 };
enum { ACTIVITY_MEMCPY = 1, ACTIVITY_MEMSET = 2, ACTIVITY_KERNEL = 10 };
enum { COPY_HOST_TO_DEVICE = 1, COPY_DEVICE_TO_DEVICE = 8 };
enum { DEVICE_MULTIPROCESSORS = 16, DEVICE_L2_BYTES = 38, DEVICE_PAGEABLE_ACCESS = 88 };
enum { DOMAIN_DRIVER = 1, DOMAIN_RESOURCE = 3, MODULE_LOADED = 6 };
enum { STREAM_NON_BLOCKING = 1, STREAM_PER_THREAD = 2, CAPTURE_RELAXED = 2, EXTRA_BUFFER = 1, EXTRA_SIZE = 2 };

/* The driver's structures. */

typedef struct {
    int id;
    uint64_t value[8];
} Attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
} Shape;

typedef struct {
    Shape shape;
    void *stream;
    Attribute *attributes;
    unsigned count;
} LaunchConfig;

typedef struct {
    void *function;
    Shape shape;
    void **arguments, **extra, *kernel, *context;
} KernelNode;

typedef struct {
    uint64_t address;
    size_t pitch;
    unsigned value, element_bytes;
    size_t width, height;
} Memset;

typedef struct {
    size_t offset[4];
    int type;
    void *host;
    uint64_t address;
    void *array[2];
    size_t pitch[2];
} CopyEnd;

typedef struct {
    CopyEnd from, to;
    size_t extent[3];
} Memcpy;

typedef struct {
    int type, unused[3];
    union {
        KernelNode kernel;
        Memset set;
        struct {
            int flags;
            void *context;
            Memcpy parameters;
        } copy;
        void *graph;
    };
} AnyNode;

/* What CUPTI passes to a callback. */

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

typedef struct {
    uint32_t id;
    size_t bytes;
    const char *cubin;
} Module;

typedef struct {
    void *context, *stream;
    const Module *module;
} Resource;

/* The first arguments of the calls that replay follows, as `Call.arguments` holds them. */

typedef struct {
    void *function;
    Shape shape;
    void *stream, **arguments, **extra; /* a cooperative launch has no `extra` */
} LaunchArguments;

typedef struct {
    const LaunchConfig *config;
    void *function, **arguments, **extra;
} ConfiguredLaunchArguments;

typedef struct {
    void *executable, *stream;
} GraphLaunchArguments;

typedef struct {
    uint64_t address;
    unsigned value; /* of which a narrower memset fills only the low bytes */
    size_t count;
    void *stream; /* only if it is asynchronous */
} MemsetArguments;

typedef struct {
    uint64_t to, from;
    size_t bytes;
    void *stream; /* only if it is asynchronous */
} CopyArguments;

typedef struct {
    uint64_t *address;
    size_t bytes;
} AllocationArguments;

typedef struct {
    uint64_t *address;
    size_t *pitch, width, height;
} RowAllocationArguments;

typedef struct {
    uint64_t address;
} FreeArguments;

typedef struct {
    uint64_t address;
    size_t bytes;
} RangeArguments;

typedef struct {
    void **executable, *graph;
} InstantiationArguments;

typedef struct {
    void *executable;
} ExecutableArguments;

typedef struct {
    void *executable, *graph;
} UpdateArguments;

typedef struct {
    void *executable, *node, *parameters;
} NodeArguments;

typedef struct {
    void *executable, *node;
    unsigned enabled;
} EnablingArguments;

/* CUPTI's records of what ran. Later versions only add fields at the end. */

typedef struct {
    uint32_t kind;
    uint16_t configuration, registers;
    uint32_t caches[2];
    uint64_t start_ns, end_ns, completed_ns;
    uint32_t device, context, stream, grid[3], block[3];
    uint32_t static_shared_bytes, dynamic_shared_bytes, local_bytes[2], correlation;
    int64_t grid_id;
    const char *name;
} KernelRecord;

typedef struct {
    uint32_t kind;
    uint8_t direction, unused[3]; /* a memset has its value here */
    uint64_t bytes, start_ns, end_ns;
    uint32_t device, context, stream, correlation;
} TransferRecord;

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
    X(cuMemcpyAsync, uint64_t, uint64_t, size_t, void *) \
    X(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
    X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *) \
    X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *) \
    X(cuMemcpy3DAsync_v2, const Memcpy *, void *) \
    X(cuMemsetD8Async, uint64_t, unsigned char, size_t, void *) \
    X(cuMemsetD16Async, uint64_t, unsigned short, size_t, void *) \
    X(cuMemsetD32Async, uint64_t, unsigned, size_t, void *) \
    X(cuMemsetD2D8Async, uint64_t, size_t, unsigned char, size_t, size_t, void *) \
    X(cuMemsetD2D16Async, uint64_t, size_t, unsigned short, size_t, size_t, void *) \
    X(cuMemsetD2D32Async, uint64_t, size_t, unsigned, size_t, size_t, void *) \
    X(cuPointerGetAttribute, void *, int, uint64_t) \
    X(cuModuleLoadData, void **, const void *) \
    X(cuModuleGetFunction, void **, void *, const char *) \
    X(cuModuleGetGlobal_v2, uint64_t *, size_t *, void *, const char *) \
    X(cuFuncGetModule, void **, void *) \
    X(cuFuncGetName, const char **, void *) \
    X(cuFuncGetParamInfo, void *, size_t, size_t *, size_t *) \
    X(cuKernelGetFunction, void **, void *) \
    X(cuKernelGetName, const char **, void *) \
    X(cuKernelGetParamInfo, void *, size_t, size_t *, size_t *) \
    X(cuLaunchKernelEx, const LaunchConfig *, void *, void **, void **) \
    X(cuStreamCreate, void **, unsigned) \
    X(cuStreamGetGreenCtx, void *, void **) \
    X(cuStreamIsCapturing, void *, int *) \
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

typedef void OnCall(void *unused, int domain, uint32_t id, const Call *call);
typedef void GiveBuffer(uint8_t **buffer, size_t *bytes, size_t *most_records);
typedef void TakeBuffer(void *context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t filled);

#define CUPTI_CALLS(X) \
    X(cuptiGetResultString, int, const char **) \
    X(cuptiSubscribe, void **, OnCall *, void *) \
    X(cuptiEnableDomain, uint32_t, void *, int) \
    X(cuptiEnableCallback, uint32_t, void *, int, uint32_t) \
    X(cuptiActivityRegisterCallbacks, GiveBuffer *, TakeBuffer *) \
    X(cuptiActivityEnable, int) \
    X(cuptiActivityDisable, int) \
    X(cuptiActivityFlushAll, uint32_t) \
    X(cuptiActivityGetNextRecord, uint8_t *, size_t, void **)

#define DECLARE(name, ...) extern int (*name)(__VA_ARGS__);
DRIVER_CALLS(DECLARE)
CUPTI_CALLS(DECLARE)

/* Look the calls up. If that fails, the supervisor has been told why. */
bool nvidia_load(void);
const char *driver_error(int status);
const char *cupti_error(int status);
