/* The entry point, and what the program's calls to the driver mean for replay. */
#include "replay.h"

enum { MOST_CALL_IDS = 4096, REMEMBERED = 17 };

int open_captures;
bool unrestorable;
static __thread int depth; /* of calls within calls */
static __thread Operations recent; /* the kernels and memsets that this thread launched last, on one stream */
static __thread unsigned recent_epoch;
static unsigned epoch; /* counts the calls after which earlier launches may no longer be valid */

static bool succeeded(const Call *call) { return !*call->status; }
static bool is_asynchronous(const Call *call) { return strstr(call->name, "Async"); }

/* In the calls whose names end in _ptsz or _ptds, no stream means the thread's own. */
static void *actual_stream(const Call *call, void *stream) {
    return !stream && strstr(call->name, "_pt") ? (void *)STREAM_PER_THREAD : stream;
}

/* A captured launch does not run, and waiting for the GPU would break the capture. The driver is asked too, since a
 * capture can begin by a call that is newer than this library or than CUPTI. */
static bool is_capturing(void *stream) {
    int capturing = 0;
    if (!open_captures && orders_wait() && !cuStreamIsCapturing(stream, &capturing) && capturing) open_captures = 1;
    return open_captures > 0;
}

/* Makes room in `recent` for one more operation on this stream. False if that is only captured. */
static bool make_room(void *stream) {
    bool capturing = is_capturing(stream);
    if (capturing || recent_epoch != epoch || (recent.count && recent.items[0].place != stream))
        remove_operations(&recent, 0, recent.count);
    if (recent.count >= REMEMBERED) remove_operations(&recent, 0, 1);
    recent_epoch = epoch;
    return !capturing;
}

static void offer_kernel(const Call *call, KernelNode launch, void *stream, const Attribute *attributes,
                         unsigned count) {
    stream = actual_stream(call, stream);
    Operation *kernel = make_room(stream) ? append_kernel(&recent, stream, &launch) : NULL;
    if (!kernel) return;
    for (unsigned i = 0; i < count; i++) keep_attribute(kernel, attributes + i);
    offer(&(Launch){call->context, stream, NULL, &recent});
}

static void on_launch(const Call *call) {
    const LaunchArguments *given = call->arguments;
    KernelNode kernel = {given->function, given->shape, given->arguments, given->extra, NULL, NULL};
    offer_kernel(call, kernel, given->stream, NULL, 0);
}

static void on_cooperative_launch(const Call *call) {
    const LaunchArguments *given = call->arguments;
    KernelNode kernel = {given->function, given->shape, given->arguments, NULL, NULL, NULL};
    offer_kernel(call, kernel, given->stream, &(Attribute){ATTRIBUTE_COOPERATIVE, {1}}, 1);
}

static void on_configured_launch(const Call *call) {
    const ConfiguredLaunchArguments *given = call->arguments;
    const LaunchConfig *config = given->config;
    if (!config) return;
    KernelNode kernel = {given->function, config->shape, given->arguments, given->extra, NULL, NULL};
    offer_kernel(call, kernel, config->stream, config->attributes, config->count);
}

static void on_graph_launch(const Call *call) {
    const GraphLaunchArguments *given = call->arguments;
    Launch launch = {call->context, actual_stream(call, given->stream), given->executable,
                     graph_operations(given->executable)};
    remove_operations(&recent, 0, recent.count);
    if (launch.operations && !is_capturing(launch.stream)) offer(&launch);
}

/* A synchronous memset names no stream, and is taken to precede whatever this thread launches next. */
static void on_memset(const Call *call) {
    const MemsetArguments *given = call->arguments;
    unsigned element_bytes = atoi(call->name + strlen("cuMemsetD")) / 8;
    void *stream = recent.count ? recent.items[0].place : actual_stream(call, NULL);
    if (is_asynchronous(call)) stream = actual_stream(call, given->stream);
    Memset set = {given->address, 0, given->value, element_bytes, given->count, 1};
    if (make_room(stream) && append_memset(&recent, stream, &set))
        offer(&(Launch){call->context, is_asynchronous(call) ? stream : NULL, NULL, &recent});
}

static void on_copy(const Call *call) {
    const CopyArguments *given = call->arguments;
    void *stream = actual_stream(call, is_asynchronous(call) ? given->stream : NULL);
    if (!orders_wait() || is_capturing(stream)) return;
    Memcpy copy = {
        .from = {.type = MEMORY_UNIFIED, .address = given->from},
        .to = {.type = MEMORY_UNIFIED, .address = given->to},
        .extent = {given->bytes, 1, 1},
    };
    Operations alone = {0};
    if (append_copy(&alone, stream, &copy)) offer(&(Launch){call->context, stream, NULL, &alone});
    free_operations(&alone);
}

static void on_capture_begun(const Call *call) {
    if (succeeded(call)) open_captures++;
}

static void on_capture_ended(const Call *call) {
    if (open_captures) open_captures--;
}

static void on_code_unloading(const Call *call) {
    epoch++;
    functions_forget();
}

static void on_context_ending(const Call *call) {
    on_code_unloading(call);
    tools_forget();
}

static void on_sharing(const Call *call) {
    unrestorable = true;
    report("shared");
}

static void on_surface(const Call *call) {
    unrestorable = true;
    if (restoring) report("unable\tsurface\t");
}

/* What is allocated in stream order during a capture belongs to the graph. */
static void on_allocated(const Call *call) {
    const AllocationArguments *given = call->arguments;
    if (succeeded(call) && !(open_captures && is_asynchronous(call)))
        memory_track((Range){*given->address, given->bytes});
}

static void on_rows_allocated(const Call *call) {
    const RowAllocationArguments *given = call->arguments;
    if (succeeded(call)) memory_track((Range){*given->address, *given->pitch * given->height});
}

/* Mapped memory can be used only once it has been made accessible. */
static void on_made_accessible(const Call *call) {
    const RangeArguments *given = call->arguments;
    if (succeeded(call)) memory_track((Range){given->address, given->bytes});
}

static void on_freeing(const Call *call) {
    const FreeArguments *given = call->arguments;
    epoch++;
    memory_free(given->address);
}

static void on_unmapping(const Call *call) {
    const RangeArguments *given = call->arguments;
    epoch++;
    memory_unmap((Range){given->address, given->bytes});
}

static void on_instantiated(const Call *call) {
    const InstantiationArguments *given = call->arguments;
    if (succeeded(call)) graph_set(*given->executable, given->graph);
}

static void on_graph_updated(const Call *call) {
    const UpdateArguments *given = call->arguments;
    if (succeeded(call)) graph_set(given->executable, given->graph);
}

static void on_graph_ending(const Call *call) {
    const ExecutableArguments *given = call->arguments;
    graph_forget(given->executable);
}

static void on_kernel_node_set(const Call *call) {
    const NodeArguments *given = call->arguments;
    if (!succeeded(call)) return;
    /* The call's first version has a structure that ends before `kernel`. */
    KernelNode kernel = {0};
    memcpy(&kernel, given->parameters, strstr(call->name, "_v") ? sizeof kernel : offsetof(KernelNode, kernel));
    graph_set_node(given->executable, given->node, NODE_KERNEL, &kernel);
}

static void on_memset_node_set(const Call *call) {
    const NodeArguments *given = call->arguments;
    if (succeeded(call)) graph_set_node(given->executable, given->node, NODE_MEMSET, given->parameters);
}

static void on_copy_node_set(const Call *call) {
    const NodeArguments *given = call->arguments;
    if (succeeded(call)) graph_set_node(given->executable, given->node, NODE_MEMCPY, given->parameters);
}

static void on_child_node_set(const Call *call) {
    const NodeArguments *given = call->arguments;
    if (succeeded(call)) graph_set_node(given->executable, given->node, NODE_GRAPH, &given->parameters);
}

static void on_any_node_set(const Call *call) {
    const NodeArguments *given = call->arguments;
    const AnyNode *node = given->parameters;
    if (succeeded(call)) graph_set_node(given->executable, given->node, node->type, node_parameters(node));
}

static void on_node_enabled(const Call *call) {
    const EnablingArguments *given = call->arguments;
    if (succeeded(call)) graph_enable_node(given->executable, given->node, given->enabled);
}

typedef struct {
    const char *name; /* without the suffixes of its versions and of its twins for per-thread streams */
    enum { BEFORE, AFTER } when;
    void (*handle)(const Call *call);
} Hook;

static const Hook HOOKS[] = {
    {"cuLaunchKernel", BEFORE, on_launch},
    {"cuLaunchKernelEx", BEFORE, on_configured_launch},
    {"cuLaunchCooperativeKernel", BEFORE, on_cooperative_launch},
    {"cuGraphLaunch", BEFORE, on_graph_launch},
    {"cuMemsetD8", BEFORE, on_memset},
    {"cuMemsetD16", BEFORE, on_memset},
    {"cuMemsetD32", BEFORE, on_memset},
    {"cuMemsetD8Async", BEFORE, on_memset},
    {"cuMemsetD16Async", BEFORE, on_memset},
    {"cuMemsetD32Async", BEFORE, on_memset},
    {"cuMemcpy", BEFORE, on_copy},
    {"cuMemcpyDtoD", BEFORE, on_copy},
    {"cuMemcpyHtoD", BEFORE, on_copy},
    {"cuMemcpyAsync", BEFORE, on_copy},
    {"cuMemcpyDtoDAsync", BEFORE, on_copy},
    {"cuMemcpyHtoDAsync", BEFORE, on_copy},

    {"cuStreamBeginCapture", AFTER, on_capture_begun},
    {"cuStreamBeginCaptureToGraph", AFTER, on_capture_begun},
    {"cuStreamBeginCaptureToCig", AFTER, on_capture_begun},
    {"cuStreamBeginRecaptureToGraph", AFTER, on_capture_begun},
    {"cuStreamEndCapture", AFTER, on_capture_ended},
    {"cuStreamEndCaptureToCig", AFTER, on_capture_ended},
    {"cuGraphInstantiate", AFTER, on_instantiated},
    {"cuGraphInstantiateWithFlags", AFTER, on_instantiated},
    {"cuGraphInstantiateWithParams", AFTER, on_instantiated},
    {"cuGraphExecUpdate", AFTER, on_graph_updated},
    {"cuGraphExecDestroy", BEFORE, on_graph_ending},
    {"cuGraphExecKernelNodeSetParams", AFTER, on_kernel_node_set},
    {"cuGraphExecMemsetNodeSetParams", AFTER, on_memset_node_set},
    {"cuGraphExecMemcpyNodeSetParams", AFTER, on_copy_node_set},
    {"cuGraphExecChildGraphNodeSetParams", AFTER, on_child_node_set},
    {"cuGraphExecNodeSetParams", AFTER, on_any_node_set},
    {"cuGraphNodeSetEnabled", AFTER, on_node_enabled},

    {"cuMemAlloc", AFTER, on_allocated},
    {"cuMemAllocManaged", AFTER, on_allocated},
    {"cuMemAllocAsync", AFTER, on_allocated},
    {"cuMemAllocFromPoolAsync", AFTER, on_allocated},
    {"cuMemAllocPitch", AFTER, on_rows_allocated},
    {"cuMemSetAccess", AFTER, on_made_accessible},
    {"cuMemFree", BEFORE, on_freeing},
    {"cuMemFreeAsync", BEFORE, on_freeing},
    {"cuMemUnmap", BEFORE, on_unmapping},
    {"cuModuleUnload", BEFORE, on_code_unloading},
    {"cuLibraryUnload", BEFORE, on_code_unloading},
    {"cuCtxDestroy", BEFORE, on_context_ending},
    {"cuDevicePrimaryCtxReset", BEFORE, on_context_ending},

    {"cuSurfObjectCreate", BEFORE, on_surface},
    {"cuIpcGetMemHandle", BEFORE, on_sharing},
    {"cuIpcOpenMemHandle", BEFORE, on_sharing},
    {"cuMemExportToShareableHandle", BEFORE, on_sharing},
    {"cuMemImportFromShareableHandle", BEFORE, on_sharing},
    {"cuMemPoolExportPointer", BEFORE, on_sharing},
    {"cuMemPoolImportPointer", BEFORE, on_sharing},
    {"cuMemGetHandleForAddressRange", BEFORE, on_sharing},
    {"cuImportExternalMemory", BEFORE, on_sharing},
    {"cuMulticastBindMem", BEFORE, on_sharing},
    {"cuMulticastBindAddr", BEFORE, on_sharing},
    {"cuLogicalEndpointBindMem", BEFORE, on_sharing},
    {"cuLogicalEndpointBindAddr", BEFORE, on_sharing},
};

/* How the names begin of the calls that a steady program makes, and that neither take memory nor ask what is free. */
static const char *const WITHOUT_MEMORY[] = {
    "cuLaunchKernel",
    "cuLaunchCooperativeKernel",
    "cuGraphLaunch",
    "cuMemset",
    "cuMemcpy",
    "cuEvent",
    "cuKernel",
    "cuFuncGet",
    "cuFuncSet",
    "cuOccupancy",
    "cuTensorMap",
    "cuPointerGet",
    "cuGetProcAddress",
    "cuDeviceGet",
    "cuDevicePrimaryCtxGetState",
    "cuCtxGet",
    "cuCtxSetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuCtxSynchronize",
    "cuStreamGet",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
    "cuLibraryGetKernel",
    "cuDriverGetVersion",
};

typedef struct {
    bool known;
    bool may_need_memory;
    const Hook *hook; /* or NULL */
} Meaning;

static Meaning find_meaning(const char *name) {
    Meaning meaning = {true, true, NULL};
    size_t length = strcspn(name, "_");
    for (const Hook *hook = HOOKS; hook < HOOKS + sizeof HOOKS / sizeof *HOOKS; hook++)
        if (strlen(hook->name) == length && !strncmp(hook->name, name, length)) meaning.hook = hook;
    for (size_t i = 0; i < sizeof WITHOUT_MEMORY / sizeof *WITHOUT_MEMORY; i++)
        if (!strncmp(WITHOUT_MEMORY[i], name, strlen(WITHOUT_MEMORY[i]))) meaning.may_need_memory = false;
    return meaning;
}

/* Calls are known by name, since their ids are not part of any promise. The ids only spare the search. */
static Meaning meaning_for(uint32_t id, const char *name) {
    static Meaning by_id[MOST_CALL_IDS];
    if (id >= MOST_CALL_IDS) return find_meaning(name);
    if (!by_id[id].known) by_id[id] = find_meaning(name);
    return by_id[id];
}

/* Whether this is the start or the end of one of the program's outermost calls. A call that began before the
 * subscription, or after replay had finished, does not count. */
static bool is_outermost(const Call *call) {
    if (call->exiting) return depth && --depth == 0;
    if (finished && !depth && !backup_context()) return false;
    return depth++ == 0;
}

static void on_call(void *unused, int domain, uint32_t id, const Call *call) {
    if (domain == DOMAIN_RESOURCE) {
        const Module *module = ((const Resource *)call)->module;
        if (module) module_loaded(module->cubin, module->bytes);
        return;
    }
    if (is_ours) {
        last_correlation = call->correlation;
        return;
    }
    if (!is_outermost(call)) return;
    is_ours = true;
    pthread_mutex_lock(&lock);
    Meaning meaning = meaning_for(id, call->name);
    if (!call->exiting) call_began(meaning.may_need_memory);
    if (meaning.hook && meaning.hook->when == (call->exiting ? AFTER : BEFORE)) meaning.hook->handle(call);
    if (call->exiting) call_returning();
    pthread_mutex_unlock(&lock);
    is_ours = false;
}

static int subscribe(void) {
    void *subscriber;
    int status = cuptiSubscribe(&subscriber, on_call, NULL);
    if (!status) status = activity_start();
    if (!status) status = cuptiEnableCallback(1, subscriber, DOMAIN_RESOURCE, MODULE_LOADED);
    return status ? status : cuptiEnableDomain(1, subscriber, DOMAIN_DRIVER);
}

/* The driver calls this as it starts, in each process that has CUDA_INJECTION64_PATH. */
__attribute__((visibility("default"))) int InitializeInjection(void) {
    static bool started;
    if (started) return 1;
    started = true;
    if (!channel_open() || !nvidia_load()) return 1;
    restoring = *setting("RESTORE");
    int status = subscribe();
    if (status) {
        finished = true;
        report("unable\tsubscribe\t%s", cupti_error(status));
    } else if (!hold_start()) {
        finished = true;
        report("unable\tthread\t");
    }
    return 1;
}
