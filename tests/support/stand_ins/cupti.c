/* A stand-in for the CUDA driver and CUPTI in one, with a GPU that runs what is launched.
 *
 * Every kernel takes (uint64_t *cell, double watts, double seconds, struct { uint64_t *other; uint64_t count; }), and
 * changes its cell in a way that depends on how often it ran. Words in its name give it a trait:
 *   cached     right after itself it takes half the time, and a quarter of the energy above idle
 *   counted    it does its work only if its cell is 0, and leaves that at 1; `reset` sets its cell to 0
 *   flagged    it waits for ever unless its cell is 0, and leaves that at 1; `signal` sets its cell to 0
 *   Onesweep   the same, for its cell and for `other`
 *   fragile    it faults right after itself
 *   tensor     it has an after-effect, which nvml.c adds
 *   indirect   its cell holds the address of the one that it changes
 *   follows    it changes `other` too
 *   scatters   it changes `count` cells from its own on, 64 KB apart; if `spreading`, one more each time in a row
 *   dependent  it starts halfway through the kernel before it, and waits for that
 * Cell -1 is pinned host memory. Cell -2 is a `__device__` variable, which is not known to be device memory.
 *
 * It is the GPU that CUDA_VISIBLE_DEVICES names. tests/support/replay.py lists its settings. Memory that is freed or
 * unmapped can no longer be touched, though its addresses are still reported as the device's, as a pool's would be.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "nvidia.h"
#include "state.h"

enum { INVALID = 1, OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700, CAPTURING = 900 };
enum { CELLS = 64, CHUNK_WORDS = 8192, MOST_NODES = 512, MOST_ALLOCATIONS = 4096, GREEN_STREAM = 0x6000 };

typedef struct Graph Graph;
typedef struct {
    int type;
    bool disabled;
    KernelNode kernel;
    uint64_t values[5];
    void *arguments[4];
    Attribute attributes[8];
    Memset set;
    Memcpy copy;
    Graph *child;
} Node;
struct Graph {
    size_t count;
    Node nodes[MOST_NODES];
};
/* A node's handle is its address in the graph that was instantiated, which an executable remembers. */
typedef struct {
    Graph graph;
    const Graph *origin;
} Executable;

static pthread_mutex_t gpu = PTHREAD_MUTEX_INITIALIZER;
static uint64_t *memory, pinned_cell, variable;
static double until, last_start, drawn_w = -1, idle_w;
static const char *last = "";
static int own, failure, captures, harmless_bursts, in_a_row;
int tracing, bursts; /* the program reads these, to know when to end */
static FILE *kernel_log;
static __thread bool is_library;
static __thread Graph *capture;

/* CUPTI */

static OnCall *subscriber;
static GiveBuffer *give;
static TakeBuffer *take;
static uint8_t *buffer;
static size_t room, filled;
static uint32_t correlations;
static __thread uint32_t correlation;

static void flush(void) {
    if (buffer) take(NULL, 0, buffer, room, filled);
    buffer = NULL;
    filled = 0;
}

static void keep_record(const KernelRecord *record) {
    size_t most;
    if (filled + sizeof *record > room) flush();
    if (!buffer) give(&buffer, &room, &most);
    if (!buffer) return;
    memcpy(buffer + filled, record, sizeof *record);
    filled += sizeof *record;
}

static Call enter(const char *name, uint32_t id, const void *arguments) {
    Call call = {0, name, arguments, .context = &gpu, .correlation = __sync_add_and_fetch(&correlations, 1)};
    if (subscriber) subscriber(NULL, DOMAIN_DRIVER, id, &call);
    correlation = call.correlation;
    return call;
}

static int leave(Call call, uint32_t id, int status) {
    call.exiting = 1;
    call.status = &status;
    if (subscriber) subscriber(NULL, DOMAIN_DRIVER, id, &call);
    return status;
}

/* nvidia.h declares each call's name as a pointer, so the functions get theirs as assembler labels. */
#define API(name, ...) \
    int name##_(__VA_ARGS__) __asm__(#name); \
    int name##_(__VA_ARGS__)
#define GIVES(status, name) \
    API(name, void) { return status; }
/* A call that CUPTI announces, with a structure of its parameters. They are given with semicolons and by name. */
#define TRACED(name, parameters, fields, values, status) \
    API(name, UNPACK parameters) { \
        struct { \
            UNPACK fields; \
        } given = {UNPACK values}; \
        static const uint32_t id = __COUNTER__; \
        Call call = enter(#name, id, &given); \
        return leave(call, id, status); \
    }
#define UNPACK(...) __VA_ARGS__
#define TRACED1(name, a, A, status) TRACED(name, (a A), (a A), (A), status)
#define TRACED2(name, a, A, b, B, status) TRACED(name, (a A, b B), (a A; b B), (A, B), status)
#define TRACED3(name, a, A, b, B, c, C, status) TRACED(name, (a A, b B, c C), (a A; b B; c C), (A, B, C), status)
#define TRACED4(name, a, A, b, B, c, C, d, D, status) \
    TRACED(name, (a A, b B, c C, d D), (a A; b B; c C; d D), (A, B, C, D), status)
#define ONLY_TRACED(name) TRACED1(name, void *, unused, 0)

API(cuptiGetResultString, int status, const char **name) {
    *name = "CUPTI_ERROR_STAND_IN";
    return 0;
}

API(cuptiSubscribe, void **handle, OnCall *callback) {
    if (lists(own, "fail", "subscribe")) return 39;
    subscriber = callback;
    return 0;
}

API(cuptiActivityRegisterCallbacks, GiveBuffer *giving, TakeBuffer *taking) {
    give = giving;
    take = taking;
    return 0;
}

API(cuptiActivityEnable, int kind) { return !(tracing = 1); }
API(cuptiActivityDisable, int kind) { return tracing = 0; }

API(cuptiActivityFlushAll, uint32_t forced) {
    pthread_mutex_lock(&gpu);
    flush();
    return pthread_mutex_unlock(&gpu);
}

API(cuptiActivityGetNextRecord, uint8_t *records, size_t bytes, uint8_t **record) {
    *record = *record ? *record + sizeof(KernelRecord) : records;
    return *record >= records + bytes;
}

GIVES(0, cuptiEnableDomain)
GIVES(0, cuptiEnableCallback)

/* The GPU */

static void write_step(const char *name, double at, double value, double *held) {
    if (value == *held) return;
    FILE *file = fopen(file_of(own, name), "ae");
    fprintf(file, "%.6f %g\n", at, *held = value);
    fclose(file);
}

static void draw(double at, double watts, const char *kernel) {
    static double tensor_work;
    write_step("power", at, watts, &drawn_w);
    write_step("tensor_work", at, kernel && strstr(kernel, "tensor"), &tensor_work);
}

/* Returns when the work begins. */
static double occupy(double watts, double seconds, const char *kernel) {
    double start = now_s();
    if (is_library && start < until + 0.03) start = until; /* a busy test machine leaves no gaps in a burst */
    if (start > until && until) draw(until, idle_w, NULL);
    start = fmax(start, until);
    until = start + seconds;
    draw(start, watts, kernel);
    return start;
}

/* Transfers move a megabyte in a millisecond. */
static void transfer(uint32_t kind, uint8_t direction, uint64_t bytes) {
    double seconds = fmin(fmax(bytes * 1e-9, 2e-6), 2e-3), start = occupy(bytes > 1024 ? 450 : idle_w, seconds, NULL);
    union {
        KernelRecord room;
        TransferRecord transfer;
    } record = {.transfer = {kind, direction, {0}, bytes, start * 1e9, 0, 0, 0, 7, correlation}};
    record.transfer.end_ns = record.transfer.start_ns + (uint64_t)(seconds * 1e9);
    if (tracing) keep_record(&record.room);
}

static void change(uint64_t *cell) { *cell = *cell * 31 + 7; }

static void run_library_kernel(const char *name, const uint64_t *values, unsigned blocks) {
    uint64_t *list = (uint64_t *)values[0];
    for (size_t i = 0; strstr(name, "checksum") && i < values[2]; i++) {
        uint64_t hash = 1;
        for (size_t word = 0; word < CHUNK_WORDS; word++) hash = (hash ^ ((uint64_t *)list[i])[word]) * 0x100000001b3;
        ((uint64_t *)values[1])[i] = hash;
    }
    for (size_t i = 0; strstr(name, "combine") && i < blocks / 4; i++) {
        uint64_t *job = list + i * values[1], sum[CHUNK_WORDS] = {0};
        for (size_t entry = 1; entry < values[1]; entry++)
            for (size_t word = 0; job[entry] && word < CHUNK_WORDS; word++) sum[word] ^= ((uint64_t *)job[entry])[word];
        sum[0] += lists(own, "fail", "combine");
        memcpy((void *)job[0], sum, sizeof sum);
    }
    for (size_t i = 0; strstr(name, "reset") && i < values[1]; i++) *(uint32_t *)list[2 * i] = list[2 * i + 1];
}

/* Changes the memory, and whatever the kernel's traits change of its power and its time. */
static void run_program_kernel(const char *name, const uint64_t *values, double *watts, double *seconds) {
    uint64_t *cell = (uint64_t *)values[0], *other = (uint64_t *)values[3];
    in_a_row = name == last ? in_a_row + 1 : 0;
    if (strstr(name, "cached") && in_a_row) {
        *seconds /= 2;
        *watts = (idle_w + *watts) / 2;
    }
    if (strstr(name, "counted") && *cell) {
        *seconds /= 50;
        *watts = idle_w + 10;
    }
    if (strstr(name, "flagged") && *cell && bursts > harmless_bursts) *seconds = 60;
    if (strstr(name, "Onesweep") && (*cell || *other)) *seconds = 60;
    if (strstr(name, "fragile") && in_a_row) failure = ILLEGAL_ADDRESS;
    if (strstr(name, "follows")) change(other);
    if (strstr(name, "Onesweep")) *other = 1;
    size_t count = strstr(name, "scatters") ? values[4] + (strstr(name, "spreading") ? in_a_row : 0) : 1;
    for (size_t i = 1; i < count && i < 1024; i++) change(cell + i * CHUNK_WORDS);

    if (strstr(name, "reset") || strstr(name, "signal"))
        *cell = 0;
    else if (strstr(name, "counted") || strstr(name, "flagged") || strstr(name, "Onesweep"))
        *cell = 1;
    else
        change(strstr(name, "indirect") ? (uint64_t *)*cell : cell);
}

static bool is_library_kernel(const char *name) { return !strncmp(name, "tracemerge_", strlen("tracemerge_")); }

static void run_kernel(const Node *node) {
    const char *name = node->kernel.function;
    const Shape *shape = &node->kernel.shape;
    double watts = strstr(name, "reset") ? idle_w : 300, seconds = strstr(name, "reset") ? 2e-6 : 4e-4;
    if (is_library_kernel(name)) {
        run_library_kernel(name, node->values, shape->grid[0]);
    } else {
        memcpy(&watts, node->values + 1, sizeof watts);
        memcpy(&seconds, node->values + 2, sizeof seconds);
        run_program_kernel(name, node->values, &watts, &seconds);
    }
    double earlier_end = until, start = occupy(watts, seconds, last = name);
    bool starts_early = strstr(name, "dependent") && !is_library && start == earlier_end;
    KernelRecord record = {ACTIVITY_KERNEL, .registers = 40, .stream = 7, .static_shared_bytes = 512, .name = name};
    record.start_ns = 1e9 * (starts_early ? (last_start + start) / 2 : start);
    record.end_ns = (uint64_t)(start * 1e9) + (uint64_t)(seconds * 1e9);
    record.dynamic_shared_bytes = shape->shared_bytes;
    record.correlation = correlation;
    memcpy(record.grid, shape->grid, sizeof record.grid);
    memcpy(record.block, shape->block, sizeof record.block);
    last_start = start;
    if (kernel_log) fprintf(kernel_log, "%s %.7f %.7f %d %d\n", name, start, until, shape->grid[0], shape->block[0]);
    if (tracing) keep_record(&record);
}

static void execute(const Node *node) {
    const Memset *set = &node->set;
    const Memcpy *copy = &node->copy;
    if (node->disabled) return;
    if (node->type == NODE_KERNEL) run_kernel(node);
    if (node->type == NODE_MEMSET) {
        for (size_t i = 0; i < set->width * set->height; i++) {
            uint64_t address = set->address + i / set->width * set->pitch + i % set->width * set->element_bytes;
            memcpy((void *)address, &set->value, set->element_bytes);
        }
        transfer(ACTIVITY_MEMSET, set->value, set->width * set->height * set->element_bytes);
    }
    if (node->type == NODE_MEMCPY) {
        memcpy((void *)copy->to.address, (void *)copy->from.address, copy->extent[0]);
        bool is_pinned = copy->from.address == (uintptr_t)&pinned_cell;
        transfer(ACTIVITY_MEMCPY, is_pinned ? COPY_HOST_TO_DEVICE : COPY_DEVICE_TO_DEVICE, copy->extent[0]);
        last = "";
    }
    for (size_t i = 0; node->type == NODE_GRAPH && i < node->child->count; i++) execute(node->child->nodes + i);
}

static int submit(const Node *nodes, size_t count) {
    if (capture) {
        memcpy(capture->nodes + capture->count, nodes, count * sizeof *nodes);
        capture->count += count;
        return 0;
    }
    pthread_mutex_lock(&gpu);
    for (size_t i = 0; i < count && !failure && until < now_s() + 30; i++) execute(nodes + i);
    double ahead = until - now_s();
    pthread_mutex_unlock(&gpu);
    if (ahead > 0.1) usleep(1e6 * (ahead - 0.1)); /* the queue is full */
    return failure;
}

static int synchronize(void) {
    if (captures) return failure = CAPTURING;
    for (double left; (left = until - now_s()) > 0;) usleep(1e6 * left);
    pthread_mutex_lock(&gpu);
    if (until && until < now_s()) draw(until, idle_w, NULL);
    pthread_mutex_unlock(&gpu);
    return failure;
}

TRACED1(cuCtxSynchronize, void *, unused, synchronize())

/* Memory */

static struct {
    uint64_t address, bytes;
    bool is_library;
} allocations[MOST_ALLOCATIONS];
static int allocation_count;

/* It lies in 4 GB of addresses of its own, so that none is used twice. */
static int allocate(uint64_t *address, size_t bytes) {
    char *reserved = mmap(NULL, 1ul << 32, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved == MAP_FAILED || mprotect(reserved, bytes, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    int slot = __sync_fetch_and_add(&allocation_count, 1) % MOST_ALLOCATIONS;
    allocations[slot].address = *address = (uintptr_t)reserved;
    allocations[slot].bytes = bytes;
    allocations[slot].is_library = is_library;
    return 0;
}

static int allocate_rows(uint64_t *address, size_t *pitch, size_t width, size_t height) {
    *pitch = (width + 511) / 512 * 512;
    return allocate(address, *pitch * height);
}

static int unmap(uint64_t address, size_t bytes) {
    return mmap((void *)address, bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) ==
           MAP_FAILED;
}

API(cuMemGetAddressRange_v2, uint64_t *start, size_t *bytes, uint64_t address) {
    for (int i = 0; i < allocation_count && i < MOST_ALLOCATIONS; i++) {
        if (address - allocations[i].address >= allocations[i].bytes) continue;
        *start = allocations[i].address;
        *bytes = allocations[i].bytes;
        return 0;
    }
    return INVALID;
}

API(cuPointerGetAttribute, int *value, int attribute, uint64_t address) {
    uint64_t start;
    size_t bytes;
    bool is_pinned = address == (uintptr_t)&pinned_cell;
    if (!is_pinned && cuMemGetAddressRange_v2_(&start, &bytes, address)) return INVALID;
    if (attribute == POINTER_DEVICE)
        *value = 0;
    else
        *value = is_pinned ? MEMORY_HOST : MEMORY_DEVICE;
    return 0;
}

/* Only the library's allocations count against what is free. */
static int memory_info(size_t *free, size_t *all) {
    *all = 80ul << 30;
    *free = number(own, "free_mib", 70000) * (1 << 20);
    for (int i = 0; i < allocation_count && i < MOST_ALLOCATIONS; i++)
        if (allocations[i].is_library) *free -= allocations[i].bytes;
    return 0;
}

/* One of the library's allocations, or 0. */
uint64_t library_memory(void) {
    for (int i = 0; i < allocation_count && i < MOST_ALLOCATIONS; i++)
        if (allocations[i].is_library) return allocations[i].address;
    return 0;
}

static int free_allocation(uint64_t address) {
    for (int i = 0; i < allocation_count && i < MOST_ALLOCATIONS; i++)
        if (allocations[i].address == address) allocations[i].is_library = false;
    return unmap(address, 1ul << 32);
}

TRACED2(cuMemGetInfo_v2, size_t *, free, size_t *, all, memory_info(free, all))
API(cuMemAddressReserve, uint64_t *address, size_t bytes) { return allocate(address, bytes) || unmap(*address, bytes); }
TRACED2(cuMemAlloc_v2, uint64_t *, address, size_t, bytes, allocate(address, bytes))
TRACED2(cuMemAllocManaged, uint64_t *, address, size_t, bytes, allocate(address, bytes))
TRACED2(cuMemAllocAsync, uint64_t *, address, size_t, bytes, allocate(address, bytes))
TRACED2(cuMemAllocFromPoolAsync, uint64_t *, address, size_t, bytes, allocate(address, bytes))
TRACED4(cuMemAllocPitch_v2, uint64_t *, address, size_t *, pitch, size_t, width, size_t, height,
        allocate_rows(address, pitch, width, height))
TRACED2(cuMemSetAccess, uint64_t, address, size_t, bytes, mprotect((void *)address, bytes, PROT_READ | PROT_WRITE))
TRACED2(cuMemUnmap, uint64_t, address, size_t, bytes, unmap(address, bytes))
TRACED1(cuMemFree_v2, uint64_t, address, free_allocation(address))
TRACED1(cuMemFreeAsync, uint64_t, address, free_allocation(address))

uint64_t *cell_at(int number) {
    if (number == -1) return &pinned_cell;
    return number == -2 ? &variable : memory + number;
}

static int set(uint64_t address, size_t pitch, unsigned value, unsigned element_bytes, size_t width, size_t height) {
    return submit(&(Node){NODE_MEMSET, .set = {address, pitch, value, element_bytes, width, height}}, 1);
}

#define MEMSETS(bits, Value) \
    TRACED3(cuMemsetD##bits##_v2, uint64_t, at, Value, value, size_t, count, set(at, 0, value, bits / 8, count, 1)) \
    TRACED4(cuMemsetD##bits##Async, uint64_t, at, Value, value, size_t, count, void *, stream, \
            set(at, 0, value, bits / 8, count, 1)) \
    API(cuMemsetD2D##bits##Async, uint64_t at, size_t pitch, Value value, size_t width, size_t height) { \
        return set(at, pitch, value, bits / 8, width, height); \
    }
MEMSETS(8, uint8_t)
MEMSETS(16, uint16_t)
MEMSETS(32, uint32_t)

static int copy(uint64_t to, uint64_t from, size_t bytes) {
    if (to == (uintptr_t)memory && is_library && lists(own, "fail", "restore")) return INVALID;
    Memcpy linear = {{.type = MEMORY_DEVICE, .address = from}, {.type = MEMORY_DEVICE, .address = to}, {bytes, 1, 1}};
    return submit(&(Node){NODE_MEMCPY, .copy = linear}, 1);
}

#define COPIES(plain, asynchronous) \
    TRACED3(plain, uint64_t, to, uint64_t, from, size_t, bytes, copy(to, from, bytes)) \
    TRACED4(asynchronous, uint64_t, to, uint64_t, from, size_t, bytes, void *, stream, copy(to, from, bytes))
COPIES(cuMemcpy, cuMemcpyAsync)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2)
API(cuMemcpy3DAsync_v2, const Memcpy *given) { return copy(given->to.address, given->from.address, given->extent[0]); }

ONLY_TRACED(cuSurfObjectCreate)
ONLY_TRACED(cuIpcGetMemHandle)
ONLY_TRACED(cuIpcOpenMemHandle_v2)
ONLY_TRACED(cuMemExportToShareableHandle)
ONLY_TRACED(cuMemImportFromShareableHandle)
ONLY_TRACED(cuMemPoolExportPointer)
ONLY_TRACED(cuMemPoolImportPointer)
ONLY_TRACED(cuMemGetHandleForAddressRange)
ONLY_TRACED(cuImportExternalMemory)
ONLY_TRACED(cuMulticastBindMem)
ONLY_TRACED(cuMulticastBindAddr)
ONLY_TRACED(cuLogicalEndpointBindMem)
ONLY_TRACED(cuLogicalEndpointBindAddr)

/* Launches. A function's handle is its name. */

static Node kernel_node(const char *function, Shape shape, void **arguments) {
    Node node = {NODE_KERNEL, .kernel = {(void *)function, shape}};
    int parameters = !is_library_kernel(function) ? 4 : strstr(function, "checksum") ? 3 : 2;
    for (int i = 0; i < parameters; i++) memcpy(node.values + i, arguments[i], i == 3 ? 16 : 8);
    return node;
}

/* What the library launches is logged, with the ids of its attributes. */
static int launch(const char *function, const LaunchConfig *config, void **arguments) {
    Node node = kernel_node(function, config->shape, arguments);
    for (unsigned i = 0; i < config->count; i++) node.attributes[i] = config->attributes[i];
    if (is_library && !is_library_kernel(function)) {
        FILE *file = fopen(file_of(own, "repeated"), "ae");
        fprintf(file, "%s %s", function, capture ? "burst" : "once");
        for (unsigned i = 0; i < config->count; i++) fprintf(file, " %d", config->attributes[i].id);
        fprintf(file, "\n");
        fclose(file);
    }
    return submit(&node, 1);
}

#define LAUNCHES(name) \
    TRACED(name, (const char *function, const Shape *shape, void *stream, void **arguments), \
           (const char *function; Shape shape; void *stream; void **arguments; void **extra), \
           (function, *shape, stream, arguments), launch(function, &(LaunchConfig){*shape}, arguments))
LAUNCHES(cuLaunchKernel) /* unlike the driver's, these take the shape in one piece */
LAUNCHES(cuLaunchKernel_ptsz)
LAUNCHES(cuLaunchCooperativeKernel)
TRACED4(cuLaunchKernelEx, const LaunchConfig *, config, const char *, function, void **, arguments, void **, extra,
        launch(function, config, arguments))

API(cuModuleLoadData, void **module, const char *cubin, size_t bytes) {
    Resource resource = {.module = &(Module){1, bytes, cubin}};
    if (subscriber && *cubin == 0x7f) subscriber(NULL, DOMAIN_RESOURCE, MODULE_LOADED, (Call *)&resource);
    return 0;
}

API(cuModuleGetFunction, const char **function, void *module, const char *name) { return !(*function = name); }
API(cuFuncGetName, const char **name, const char *function) { return !(*name = function); }
API(cuFuncGetModule, void **module, void *function) { return !(*module = &gpu); }

API(cuFuncGetParamInfo, void *function, size_t i, size_t *offset, size_t *bytes) {
    *offset = 8 * i;
    *bytes = i == 3 ? 16 : 8;
    return i > 3;
}

API(cuModuleGetGlobal_v2, void **address, size_t *bytes, void *module, const char *name) {
    *address = &variable;
    *bytes = sizeof variable;
    return strcmp(name, "variable");
}

GIVES(INVALID, cuKernelGetFunction)
GIVES(INVALID, cuKernelGetName)
GIVES(INVALID, cuKernelGetParamInfo)
ONLY_TRACED(cuModuleUnload)
ONLY_TRACED(cuLibraryUnload)
ONLY_TRACED(cuCtxDestroy_v2)
ONLY_TRACED(cuDevicePrimaryCtxReset_v2)

/* Graphs */

static int begin_capture(void) {
    __sync_add_and_fetch(&captures, 1);
    capture = calloc(1, sizeof *capture);
    return 0;
}

static int end_capture(Graph **graph) {
    __sync_sub_and_fetch(&captures, 1);
    *graph = capture;
    capture = NULL;
    return 0;
}

TRACED1(cuStreamBeginCapture_v2, void *, stream, begin_capture())
TRACED1(cuStreamBeginCaptureToGraph, void *, stream, begin_capture())
TRACED1(cuStreamBeginCaptureToCig, void *, stream, begin_capture())
TRACED1(cuStreamBeginRecaptureToGraph, void *, stream, begin_capture())
API(beginUnannouncedCapture, void) { return begin_capture(); }
TRACED2(cuStreamEndCapture, void *, stream, Graph **, graph, end_capture(graph))
TRACED2(cuStreamEndCaptureToCig, void *, stream, Graph **, graph, end_capture(graph))

API(cuStreamIsCapturing, void *stream, int *capturing) {
    *capturing = capture != NULL;
    return 0;
}

/* Captures a child graph, or a node of any other type that does nothing. */
API(captureNode, int type, Graph *child) { return submit(&(Node){type, .child = child}, 1); }
Node *node_at(Graph *graph, int number) { return graph->nodes + number; }

static int instantiate(Executable **made, const Graph *graph) {
    *made = malloc(sizeof **made);
    **made = (Executable){*graph, graph};
    return 0;
}

static int update(Executable *made, const Graph *graph) {
    made->graph = *graph;
    return 0;
}

static Node *own_node(Executable *made, const Node *node) { return made->graph.nodes + (node - made->origin->nodes); }

static int set_node(Executable *made, const Node *node, int type, const void *parameters) {
    const KernelNode *kernel = parameters;
    Node *changed = own_node(made, node);
    if (type == NODE_KERNEL) *changed = kernel_node(kernel->function, kernel->shape, kernel->arguments);
    if (type == NODE_MEMSET) changed->set = *(const Memset *)parameters;
    if (type == NODE_MEMCPY) changed->copy = *(const Memcpy *)parameters;
    if (type == NODE_GRAPH) changed->child = (Graph *)parameters;
    return 0;
}

static int enable_node(Executable *made, const Node *node, unsigned enabled) {
    own_node(made, node)->disabled = !enabled;
    return 0;
}

static int launch_graph(const Graph *graph) {
    int sent = is_library ? number(own, "signal", 0) : 0;
    if (sent) {
        unlink(file_of(own, "signal"));
        usleep(300000);
        kill(has(own, "signal_alone") ? getpid() : 0, sent);
    }
    return submit(graph->nodes, graph->count);
}

static int destroy(Executable *made) {
    if (is_library) free(made); /* the program's keep their handles, so that a test can use one again */
    return 0;
}

TRACED2(cuGraphInstantiate_v2, Executable **, made, Graph *, graph, instantiate(made, graph))
TRACED2(cuGraphInstantiateWithFlags, Executable **, made, Graph *, graph, instantiate(made, graph))
TRACED2(cuGraphInstantiateWithParams, Executable **, made, Graph *, graph, instantiate(made, graph))
TRACED2(cuGraphExecUpdate_v2, Executable *, made, Graph *, graph, update(made, graph))
TRACED2(cuGraphLaunch, Executable *, made, void *, stream, launch_graph(&made->graph))
TRACED1(cuGraphExecDestroy, Executable *, made, destroy(made))
#define SETS_NODE(name, type) \
    TRACED3(name, Executable *, made, Node *, node, const void *, given_as, set_node(made, node, type, given_as))
SETS_NODE(cuGraphExecKernelNodeSetParams_v2, NODE_KERNEL)
SETS_NODE(cuGraphExecMemsetNodeSetParams, NODE_MEMSET)
SETS_NODE(cuGraphExecMemcpyNodeSetParams, NODE_MEMCPY)
SETS_NODE(cuGraphExecChildGraphNodeSetParams, NODE_GRAPH)
TRACED3(cuGraphExecNodeSetParams, Executable *, made, Node *, node, const AnyNode *, any,
        set_node(made, node, any->type, &any->kernel))
TRACED3(cuGraphNodeSetEnabled, Executable *, made, Node *, node, unsigned, enabled, enable_node(made, node, enabled))
API(cuGraphUpload, void) { return !++bursts; }

API(cuGraphDestroy, Graph *graph) {
    memset(graph, 0xff, sizeof *graph);
    if (is_library) free(graph);
    return 0;
}

/* Nodes and edges are listed last first, since the driver promises no order. */
API(cuGraphGetNodes, Graph *graph, void **nodes, size_t *count) {
    for (size_t i = 0; nodes && i < graph->count; i++) nodes[i] = graph->nodes + graph->count - 1 - i;
    *count = graph->count;
    return 0;
}

API(cuGraphGetEdges_v2, Graph *graph, Node **from, Node **to, void *data, size_t *count) {
    for (size_t i = 0; from && i + 1 < graph->count; i++) {
        to[i] = graph->nodes + graph->count - 1 - i;
        from[i] = to[i] - 1;
    }
    *count = graph->count ? graph->count - 1 : 0;
    return 0;
}

API(cuGraphKernelNodeGetParams_v2, Node *node, KernelNode *kernel) {
    for (int i = 0; i < 4; i++) node->arguments[i] = node->values + i;
    *kernel = node->kernel;
    kernel->arguments = node->arguments;
    kernel->context = strstr(kernel->function, "green") ? (void *)GREEN_STREAM : &gpu;
    return 0;
}

API(cuGraphKernelNodeGetAttribute, Node *node, int id, uint64_t *value) {
    for (int i = 0; i < 8; i++)
        if (node->attributes[i].id == id) *value = node->attributes[i].value[0];
    return 0;
}

#define READS_NODE(name, field) \
    API(name, Node *node, __typeof__(node->field) *value) { \
        *value = node->field; \
        return 0; \
    }
READS_NODE(cuGraphNodeGetType, type)
READS_NODE(cuGraphMemsetNodeGetParams, set)
READS_NODE(cuGraphMemcpyNodeGetParams, copy)
READS_NODE(cuGraphChildGraphNodeGetGraph, child)

/* The rest of the driver */

API(cuInit, unsigned flags) {
    own = getenv("CUDA_VISIBLE_DEVICES") ? atoi(getenv("CUDA_VISIBLE_DEVICES")) : 0;
    idle_w = load_of(own).watts[0];
    harmless_bursts = number(own, "harmless_bursts", 0);
    kernel_log = getenv("STAND_IN_KERNEL_LOG") ? fopen(getenv("STAND_IN_KERNEL_LOG"), "we") : NULL;
    void *library = getenv("CUDA_INJECTION64_PATH") ? dlopen(getenv("CUDA_INJECTION64_PATH"), RTLD_NOW) : NULL;
    if (library) ((int (*)(void))dlsym(library, "InitializeInjection"))();
    return cuMemAlloc_v2_((uint64_t *)&memory, CELLS * sizeof *memory);
}

/* Only the library's own threads choose a context. */
API(cuCtxSetCurrent, void *context) { return !(is_library = true); }
API(cuCtxGetDevice, int *device) { return *device = 0; }
API(cuGetErrorName, int status, const char **name) { return !(*name = "CUDA_ERROR_ILLEGAL_ADDRESS"); }
GIVES(0, cuStreamCreate)

API(cuStreamGetGreenCtx, void *stream, void **context) {
    *context = stream == (void *)GREEN_STREAM ? stream : NULL;
    return 0;
}

API(cuDeviceGetUuid_v2, unsigned char *uuid, int device) {
    const char *digits = text(own, "uuid_digits", "");
    for (int i = 0; i < 16; i++) sscanf(digits + 2 * i, "%2hhx", uuid + i);
    return 0;
}

API(cuDeviceGetAttribute, int *value, int attribute, int device) {
    if (attribute == DEVICE_PAGEABLE_ACCESS)
        *value = has(own, "pageable");
    else
        *value = attribute == DEVICE_L2_BYTES ? 1024 : 132;
    return 0;
}
