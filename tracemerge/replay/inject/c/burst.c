/* Carry out one order, while the program is held: save the GPU's memory, repeat a kernel, and restore the memory. */
#include "replay.h"

#include <errno.h>
#include <time.h>

enum { MOST_CONTEXTS = 16, SMALL_MEMSET_BYTES = 1 << 20, EVICTING_THREADS = 1024 };
/* The host launches too slowly to keep a GPU busy with short kernels, so each graph holds this many repeats at most. */
enum { MOST_REPEATS = 64 };
static const double GRAPH_S = 2e-3;

/* evict(address, bytes): read a buffer that is larger than the L2 cache. */
static const char EVICT[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry evict(.param .u64 address, .param .u64 bytes) {\n"
    "  .reg .pred %p; .reg .u32 %r<8>; .reg .u64 %at, %end, %step;\n"
    "  ld.param.u64 %at, [address]; ld.param.u64 %end, [bytes]; add.u64 %end, %end, %at;\n"
    "  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mov.u32 %r3, %nctaid.x;\n"
    "  mad.lo.u32 %r0, %r0, %r1, %r2; mad.wide.u32 %at, %r0, 16, %at;\n"
    "  mul.lo.u32 %r3, %r3, %r1; mul.wide.u32 %step, %r3, 16;\n"
    "next: setp.ge.u64 %p, %at, %end; @%p ret;\n"
    "  ld.volatile.global.v4.u32 {%r4, %r5, %r6, %r7}, [%at]; add.u64 %at, %at, %step; bra next;\n"
    "}\n";

typedef struct { void *context, *stream, *evict; uint64_t buffer, bytes; int multiprocessors; } Resources;
static Resources resources[MOST_CONTEXTS];

/* What one burst repeats. */
typedef struct { const char *name; bool evicts, launches; void *graph; } Loop;

bool restoring;
__thread uint32_t last_correlation;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void pause_for(double seconds) {
    struct timespec left = {(time_t)seconds, (long)(1e9 * (seconds - (time_t)seconds))};
    while (nanosleep(&left, &left) && errno == EINTR) {}
}

void contexts_forget(void) { memset(resources, 0, sizeof resources); }

static Resources *resources_of(void *context) {
    Resources *free_slot = NULL;
    for (Resources *own = resources; own < resources + MOST_CONTEXTS; own++) {
        if (own->context == context) return own;
        if (!own->context) free_slot = own;
    }
    if (!free_slot || cuStreamCreate(&free_slot->stream, STREAM_NON_BLOCKING)) return NULL;
    return free_slot->context = context, free_slot;
}

static int prepare_eviction(Resources *own, int device) {
    if (own->evict) return 0;
    int cache_bytes, status;
    void *module;
    if ((status = cuDeviceGetAttribute(&cache_bytes, DEVICE_L2_BYTES, device)) ||
        (status = cuDeviceGetAttribute(&own->multiprocessors, DEVICE_MULTIPROCESSORS, device)) ||
        (status = cuModuleLoadData(&module, EVICT)) ||
        (status = cuMemAlloc_v2(&own->buffer, own->bytes = cache_bytes / 32 * 48ull)) ||
        (status = cuMemsetD2D8Async(own->buffer, own->bytes, 0, own->bytes, 1, own->stream)))
        return status;
    return cuModuleGetFunction(&own->evict, module, "evict");
}

static void *drain(void *context) {
    is_ours = true;
    return (void *)(intptr_t)(cuCtxSetCurrent(context) || cuCtxSynchronize());
}

/* Whether the program's earlier work ends by itself. Some waits for what the held program would do next. */
static bool drained(void *context) {
    pthread_t waiter;
    void *failed;
    struct timespec deadline = {time(NULL) + DRAIN_S, 0};
    if (pthread_create(&waiter, NULL, drain, context)) return false;
    if (!pthread_timedjoin_np(waiter, &failed, &deadline)) return !failed;
    return pthread_detach(waiter), false;
}

/* Where the repeated operations begin. Small memsets just before a kernel reset the counters and flags that it uses. */
static size_t first_repeated(const Request *request) {
    size_t first = request->count - 1;
    for (int kernels = request->order.flags & WITH_PREVIOUS ? 1 : 0; first; first--) {
        const Operation *before = &request->operations[first - 1];
        bool small = before->type == NODE_MEMSET &&
                     before->memset.width * before->memset.height * before->memset.element_bytes <= SMALL_MEMSET_BYTES;
        bool wanted = small || (before->type == NODE_KERNEL && kernels-- > 0);
        if (!wanted || before->disabled || waits_for_others(before, request->order.device, false)) break;
    }
    return first;
}

static int issue_loop(const Loop *loop, const Request *request, size_t first, Resources *own, int repeats) {
    LaunchConfig evicting = {{{2 * own->multiprocessors, 1, 1}, {EVICTING_THREADS, 1, 1}, 0}, own->stream, NULL, 0};
    int status = 0;
    while (repeats-- && !status) {
        if (loop->evicts) status = cuLaunchKernelEx(&evicting, own->evict, (void *[]){&own->buffer, &own->bytes}, NULL);
        for (size_t i = first; loop->launches && i < request->count && !status; i++)
            status = issue(&request->operations[i], own->stream);
    }
    return status;
}

static int build(Loop *loop, const Request *request, size_t first, Resources *own) {
    double fitting = GRAPH_S / (request->order.launch_s + 1e-9);
    void *graph = NULL;
    int status = cuStreamBeginCapture_v2(own->stream, CAPTURE_RELAXED);
    if (status) return status;
    int repeats = fitting > MOST_REPEATS ? MOST_REPEATS : fitting < 1 ? 1 : (int)fitting;
    status = issue_loop(loop, request, first, own, repeats);
    int ended = cuStreamEndCapture(own->stream, &graph);
    if (!status && !(status = ended) && !(status = cuGraphInstantiateWithFlags(&loop->graph, graph, 0)))
        status = cuGraphUpload(loop->graph, own->stream);
    if (graph) cuGraphDestroy(graph);
    return status;
}

/* One burst, with the GPU idle before and after it. */
static int run(const Loop *loop, const Order *order, void *stream) {
    int64_t quiet_ns = now_ns();
    pause_for(order->lead_s);
    uint32_t before = last_correlation;
    int64_t start_ns = now_ns(), end_ns = start_ns + 1e9 * order->burst_s;
    int status = 0;
    /* The first graph shows how many more will fit. Half of those are launched at a time, in case they slow down. */
    for (long launched = 0, batch = 1; batch > 0 && !status;) {
        for (long i = 0; i < batch && !status; i++) status = cuGraphLaunch(loop->graph, stream);
        if (!status) status = cuCtxSynchronize();
        launched += batch;
        double fitting = (double)(end_ns - now_ns()) * launched / (now_ns() - start_ns);
        batch = fitting > 4 ? fitting / 2 : fitting + 0.5;
    }
    if (status) return status;
    int64_t ended_ns = now_ns();
    activity_flush(true);
    pause_for(order->trail_s - (now_ns() - ended_ns) / 1e9);
    report("burst\t%u\t%s\t%u\t%u\t%ld\t%ld", order->id, loop->name, before, last_correlation, quiet_ns, now_ns());
    return 0;
}

static int run_all(const Request *request, size_t first, const Loop *loops, void *stream) {
    int status = 0;
    report("repeating\t%u", request->order.id);
    /* The earlier part of a graph gives the kernel its real inputs. */
    for (size_t i = 0; request->pending && i < first && !status; i++) {
        const Operation *earlier = &request->operations[i];
        if (!earlier->disabled && !waits_for_others(earlier, request->order.device, false))
            status = issue(earlier, stream);
    }
    if (!status) status = cuCtxSynchronize();
    for (const Loop *loop = loops; loop->name && !status; loop++) status = run(loop, &request->order, stream);
    if (!status) report("repeated\t%u", request->order.id);
    return status;
}

/* The program's state is lost, so it must not go on. The supervisor ends it, unless it has ended itself. */
static void fail(const Order *order, const char *cause, const char *error) {
    report("%s\t%u\t%s", cause, order->id, error);
    pause_for(DRAIN_S);
    abort();
}

static const char *run_restoring(const Request *request, size_t first, const Loop *loops, void *stream) {
    Backup backup = {0};
    size_t from = request->pending ? 0 : first;
    if (restoring &&
        !memory_save(&backup, request->operations + from, request->count - from, request->order.device, stream))
        return "unsaved";
    int status = run_all(request, first, loops, stream);
    if (status) fail(&request->order, "fault", driver_error(status));
    if (restoring && (status = memory_restore(&backup, stream)))
        fail(&request->order, "unrestored", driver_error(status));
    return "measured";
}

/* Returns the outcome, for the supervisor. */
const char *serve(const Request *request) {
    const Order *order = &request->order;
    if (cuCtxSetCurrent(request->context)) return "unlaunchable";
    if (waits_for_others(&request->operations[request->count - 1], order->device, order->flags & HOST_MEMORY_ALLOWED))
        return "waits";
    if (!drained(request->context)) return "undrained";
    Resources *own = resources_of(request->context);
    if (!own || (order->flags & COLD && prepare_eviction(own, order->device))) return "unlaunchable";
    /* A cold burst evicts the cache before each repeat. A burst of evictions alone tells what to subtract. */
    Loop loops[] = {{"warm", false, true}, {"cold", true, true}, {"evictions", true, false}, {0}};
    if (!(order->flags & COLD)) loops[1].name = NULL;
    size_t first = first_repeated(request);
    int status = 0;
    for (Loop *loop = loops; loop->name && !status; loop++) status = build(loop, request, first, own);
    if (!status) status = cuCtxSynchronize();
    activity_flush(true);
    const char *outcome = status ? "unlaunchable" : run_restoring(request, first, loops, own->stream);
    for (Loop *loop = loops; loop->name; loop++)
        if (loop->graph) cuGraphExecDestroy(loop->graph);
    return outcome;
}
