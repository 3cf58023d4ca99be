/* The entry point, and what the program's calls to the driver mean for replay. */
#include "replay.h"

enum { MOST_CALLS = 4096, REMEMBERED = 8 };

typedef void Handler(const Call *call);
int open_captures;
bool unrestorable;
static __thread int depth;
static __thread Operations recent; /* what this thread launched last, on one stream */
static __thread unsigned recent_epoch;
static unsigned epoch; /* counts the calls after which earlier launches may no longer be valid */

#define ARGUMENTS(...) const struct { __VA_ARGS__; } *given = call->arguments

static bool remembers(void *stream) {
    bool stale = open_captures || recent_epoch != epoch || (recent.count && recent.items[0].place != stream);
    remove_operations(&recent, 0, stale ? recent.count : recent.count >= REMEMBERED);
    recent_epoch = epoch;
    return !open_captures; /* a captured launch does not run, and waiting for the GPU would break the capture */
}

static void launching(const Call *call, KernelNode launch, void *stream, const Attribute *attributes, unsigned count) {
    Operation *kernel = remembers(stream) ? append_kernel(&recent, stream, &launch) : NULL;
    if (!kernel) return;
    for (unsigned i = 0; i < count; i++) keep_attribute(kernel, attributes + i);
    offer(call->context, &recent, false);
}

static void launch(const Call *call) {
    ARGUMENTS(void *function; Shape shape; void *stream, **arguments, **extra);
    KernelNode kernel = {given->function, given->shape, given->arguments, given->extra};
    launching(call, kernel, given->stream, NULL, 0);
}

static void launch_cooperative(const Call *call) {
    ARGUMENTS(void *function; Shape shape; void *stream, **arguments);
    Attribute cooperative = {ATTRIBUTE_COOPERATIVE, {1}};
    launching(call, (KernelNode){given->function, given->shape, given->arguments}, given->stream, &cooperative, 1);
}

static void launch_configured(const Call *call) {
    ARGUMENTS(const LaunchConfig *config; void *function, **arguments, **extra);
    const LaunchConfig *config = given->config;
    if (!config) return;
    KernelNode kernel = {given->function, config->shape, given->arguments, given->extra};
    launching(call, kernel, config->stream, config->attributes, config->count);
}

static void launch_graph(const Call *call) {
    ARGUMENTS(void *executable);
    const Operations *operations = graph_operations(given->executable);
    remove_operations(&recent, 0, recent.count);
    if (operations && !open_captures) offer(call->context, operations, true);
}

/* Only the asynchronous memsets name a stream. */
static void set_memory(const Call *call) {
    ARGUMENTS(uint64_t address; unsigned value; size_t count; void *stream);
    unsigned bytes = atoi(call->name + strlen("cuMemsetD")) / 8;
    void *stream = strstr(call->name, "Async") ? given->stream : recent.count ? recent.items[0].place : NULL;
    Memset set = {given->address, 0, given->value, bytes, given->count, 1};
    if (remembers(stream)) append(&recent, NODE_MEMSET, stream)->memset = set;
}

static void capture_began(const Call *call) { open_captures += !*call->status; }
static void capture_ended(const Call *call) { open_captures -= open_captures > 0; }
static void code_unloaded(const Call *call) { epoch++, functions_forget(); }
static void context_destroyed(const Call *call) { code_unloaded(call), contexts_forget(); }
static void memory_shared(const Call *call) { unrestorable = true, report("shared"); }
static void surface_made(const Call *call) { if (restoring) unrestorable = true, report("unable\tsurface\t"); }

/* What is allocated during a capture belongs to the graph. */
static void allocated(const Call *call) {
    ARGUMENTS(uint64_t *address; size_t bytes);
    if (!*call->status && !(open_captures && strstr(call->name, "Async"))) memory_track(*given->address, given->bytes);
}

static void allocated_rows(const Call *call) {
    ARGUMENTS(uint64_t *address; size_t *pitch, width, height);
    if (!*call->status) memory_track(*given->address, *given->pitch * given->height);
}

/* Mapped memory can be used only once it has been made accessible. */
static void made_accessible(const Call *call) {
    ARGUMENTS(uint64_t address; size_t bytes);
    if (!*call->status) memory_track(given->address, given->bytes);
}

static void freed(const Call *call) { epoch++, memory_forget(*(const uint64_t *)call->arguments, 0); }

static void unmapped(const Call *call) {
    ARGUMENTS(uint64_t address; size_t bytes);
    epoch++, memory_forget(given->address, given->bytes);
}

static void instantiated(const Call *call) {
    ARGUMENTS(void **executable, *graph);
    if (!*call->status) graph_set(*given->executable, given->graph);
}

static void updated(const Call *call) {
    ARGUMENTS(void *executable, *graph);
    if (!*call->status) graph_set(given->executable, given->graph);
}

static void destroyed(const Call *call) { graph_forget(*(void *const *)call->arguments); }

static void set_node(const Call *call, int type, const void *parameters) {
    ARGUMENTS(void *executable, *node);
    if (!*call->status) graph_set_node(given->executable, given->node, type, parameters);
}

static void *const *third(const Call *call) { return (void *const *)call->arguments + 2; }
static void set_kernel(const Call *call) { set_node(call, NODE_KERNEL, *third(call)); }
static void set_memset(const Call *call) { set_node(call, NODE_MEMSET, *third(call)); }
static void set_memcpy(const Call *call) { set_node(call, NODE_MEMCPY, *third(call)); }
static void set_child(const Call *call) { set_node(call, NODE_GRAPH, third(call)); }

static void set_any(const Call *call) {
    const struct { int type, unused[3]; char parameters[]; } *node = *third(call);
    /* A copy's flags and context come before its parameters. */
    if (node) set_node(call, node->type, node->parameters + (node->type == NODE_MEMCPY ? 16 : 0));
}

static void enabled(const Call *call) {
    ARGUMENTS(void *executable, *node; unsigned enabled);
    if (!*call->status) graph_enable_node(given->executable, given->node, given->enabled);
}

/* The first entry with which a call's name begins, so that its versions and its per-thread twin are all covered. */
typedef struct { const char *prefix; Handler *entering, *exiting; } Entry;
static const Entry ENTRIES[] = {
    {"cuLaunchKernelEx", launch_configured},
    {"cuLaunchKernel", launch},
    {"cuLaunchCooperativeKernelMultiDevice"},
    {"cuLaunchCooperativeKernel", launch_cooperative},
    {"cuGraphLaunch", launch_graph},
    {"cuMemsetD8", set_memory},
    {"cuMemsetD16", set_memory},
    {"cuMemsetD32", set_memory},
    {"cuStreamBeginCapture", NULL, capture_began},
    {"cuStreamEndCapture", NULL, capture_ended},
    {"cuGraphInstantiate", NULL, instantiated},
    {"cuGraphExecUpdate", NULL, updated},
    {"cuGraphExecDestroy", destroyed},
    {"cuGraphExecKernelNodeSetParams", NULL, set_kernel},
    {"cuGraphExecMemsetNodeSetParams", NULL, set_memset},
    {"cuGraphExecMemcpyNodeSetParams", NULL, set_memcpy},
    {"cuGraphExecChildGraphNodeSetParams", NULL, set_child},
    {"cuGraphExecNodeSetParams", NULL, set_any},
    {"cuGraphNodeSetEnabled", NULL, enabled},
    {"cuMemAllocHost"},
    {"cuMemAllocPitch", NULL, allocated_rows},
    {"cuMemAlloc", NULL, allocated},
    {"cuMemSetAccess", NULL, made_accessible},
    {"cuMemFree", freed},
    {"cuMemUnmap", unmapped},
    {"cuSurfObjectCreate", surface_made},
    {"cuModuleUnload", code_unloaded},
    {"cuLibraryUnload", code_unloaded},
    {"cuCtxDestroy", context_destroyed},
    {"cuDevicePrimaryCtxReset", context_destroyed},
    {"cuIpcGetMemHandle", memory_shared},
    {"cuIpcOpenMemHandle", memory_shared},
    {"cuMemExportToShareableHandle", memory_shared},
    {"cuMemImportFromShareableHandle", memory_shared},
    {""},
};

static const Entry *entry_of(uint32_t id, const char *name) {
    static const Entry *by_id[MOST_CALLS];
    const Entry *entry = id < MOST_CALLS && by_id[id] ? by_id[id] : ENTRIES;
    while (strncmp(name, entry->prefix, strlen(entry->prefix))) entry++;
    return id < MOST_CALLS ? by_id[id] = entry : entry;
}

static void on_call(void *unused, int domain, uint32_t id, const Call *call) {
    if (domain == DOMAIN_RESOURCE) {
        const Resource *loaded = (const Resource *)call;
        if (loaded->module) module_loaded(loaded->module->cubin, loaded->module->bytes);
        return;
    }
    if (is_ours) {
        last_correlation = call->correlation;
        return;
    }
    /* A call that began before the subscription, or after the end, was never counted. */
    if (call->exiting ? !depth || --depth : (finished && !depth) || depth++) return;
    is_ours = true;
    pthread_mutex_lock(&lock);
    if (!call->exiting) call_began();
    const Entry *entry = entry_of(id, call->name);
    Handler *handler = call->exiting ? entry->exiting : entry->entering;
    if (handler) handler(call);
    if (call->exiting) call_ended();
    pthread_mutex_unlock(&lock);
    is_ours = false;
}

/* The driver calls this as it starts, in each process that has CUDA_INJECTION64_PATH. */
__attribute__((visibility("default"))) int InitializeInjection(void) {
    static bool started;
    int socket = started ? -1 : channel_open(), status;
    started = true;
    if (socket < 0) return 1;
    restoring = *setting("RESTORE");
    void *subscriber;
    if (!nvidia_load()) return 1;
    if ((status = cuptiSubscribe(&subscriber, on_call, NULL)) || (status = activity_start()) ||
        (status = cuptiEnableCallback(1, subscriber, DOMAIN_RESOURCE, MODULE_LOADED)) ||
        (status = cuptiEnableDomain(1, subscriber, DOMAIN_DRIVER)))
        report("unable\tsubscribe\t%s", cupti_error(status));
    else if (!hold_start(socket))
        report("unable\tthread\t");
    return 1;
}
