/* Repeat a launch for long enough that the power sensor sees it, with the GPU idle before and after. */
#include "replay.h"

#include <errno.h>
#include <time.h>

/* The host launches too slowly to keep a GPU busy with short kernels, so they go in batches, each a CUDA graph. */
enum { MOST_REPEATS = 64 };
static const double BATCH_S = 2e-3;

/* A cold burst evicts the cache before each repeat. A burst of evictions alone tells what to subtract. */
typedef enum { WARM, EVICTED, EVICTIONS } Variant;
static const char *const VARIANT_NAMES[] = {"warm", "cold", "evictions"};

__thread uint32_t last_correlation;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

void pause_for(double seconds) {
    if (seconds <= 0) return;
    struct timespec left = {(time_t)seconds, (long)(1e9 * (seconds - (time_t)seconds))};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
}

static Variant last_variant(const Bursts *bursts) { return bursts->order->flags & COLD ? EVICTIONS : WARM; }

static size_t counter_count(const Bursts *bursts) {
    size_t count = 0;
    for (size_t i = 0; i < bursts->counters.count; i++) count += bursts->counters.items[i].bytes / sizeof(uint32_t);
    return count;
}

static int issue_repeat(const Bursts *bursts, Variant variant) {
    const Tools *tools = bursts->tools;
    int status = variant == WARM ? 0 : launch_eviction(tools, bursts->eviction_buffer);
    if (variant == EVICTIONS) return status;
    for (size_t i = 0; i + 1 < bursts->count && !status; i++) status = issue(&bursts->repeated[i], tools->stream);
    if (!status) status = launch_reset(tools, bursts->counter_words, counter_count(bursts));
    return status ? status : issue(&bursts->repeated[bursts->count - 1], tools->stream);
}

static int issue_batch(const Bursts *bursts, Variant variant) {
    double fitting = BATCH_S / (bursts->order->launch_s + 1e-9);
    int repeats = fitting > MOST_REPEATS ? MOST_REPEATS : (int)fitting, status = issue_repeat(bursts, variant);
    for (int i = 1; i < repeats && !status; i++) status = issue_repeat(bursts, variant);
    return status;
}

static int build_graph(Bursts *bursts, Variant variant) {
    void *stream = bursts->tools->stream, *graph = NULL;
    int status = cuStreamBeginCapture_v2(stream, CAPTURE_RELAXED);
    if (status) return status;
    status = issue_batch(bursts, variant);
    int ending_status = cuStreamEndCapture(stream, &graph);
    if (!status) status = ending_status;
    if (!status) status = cuGraphInstantiateWithFlags(&bursts->graphs[variant], graph, 0);
    if (!status) status = cuGraphUpload(bursts->graphs[variant], stream);
    if (graph) cuGraphDestroy(graph);
    return status;
}

/* Gets all ready that could fail harmlessly. Nothing of the program's runs yet. */
int bursts_prepare(Bursts *bursts) {
    int status = 0;
    if (bursts->order->flags & COLD) {
        Range *buffer = &bursts->eviction_buffer;
        buffer->bytes = bursts->tools->cache_bytes / 32 * 48ull; /* half as large again, in whole loads */
        status = cuMemAlloc_v2(&buffer->address, buffer->bytes);
        if (!status) status = cuMemsetD8Async(buffer->address, 0, buffer->bytes, bursts->tools->stream);
    }
    if (!status && counter_count(bursts))
        status = cuMemAlloc_v2(&bursts->counter_words, counter_count(bursts) * sizeof(Word));
    for (Variant variant = WARM; bursts->in_graphs && variant <= last_variant(bursts) && !status; variant++)
        status = build_graph(bursts, variant);
    return status ? status : cuCtxSynchronize();
}

void bursts_release(Bursts *bursts) {
    for (Variant variant = WARM; variant <= EVICTIONS; variant++)
        if (bursts->graphs[variant]) cuGraphExecDestroy(bursts->graphs[variant]);
    if (bursts->eviction_buffer.address) cuMemFree_v2(bursts->eviction_buffer.address);
    if (bursts->counter_words) cuMemFree_v2(bursts->counter_words);
    free(bursts->counters.items);
}

/* Notes on the GPU what the counters hold now, which is what the program's own launch would find. */
static int note_counters(const Bursts *bursts) {
    enum { AT_ONCE = 1024 };
    void *stream = bursts->tools->stream;
    uint64_t noted_at = bursts->counter_words;
    int status = 0;
    for (size_t i = 0; i < bursts->counters.count && !status; i++) {
        Range left = bursts->counters.items[i];
        while (left.bytes && !status) {
            uint32_t values[AT_ONCE] = {0};
            Word words[AT_ONCE];
            size_t bytes = left.bytes < sizeof values ? left.bytes : sizeof values, count = bytes / sizeof *values;
            status = cuMemcpyDtoHAsync_v2(values, left.address, bytes, stream);
            if (!status) status = cuCtxSynchronize();
            for (size_t k = 0; k < count; k++) words[k] = (Word){left.address + k * sizeof *values, values[k], 0};
            if (!status) status = cuMemcpyHtoDAsync_v2(noted_at, words, count * sizeof *words, stream);
            if (!status) status = cuCtxSynchronize();
            noted_at += count * sizeof *words;
            left = (Range){left.address + bytes, left.bytes - bytes};
        }
    }
    return status;
}

/* The first batch shows how many more will fit. Half of those are launched at a time, in case they slow down. */
static int repeat_for(const Bursts *bursts, Variant variant, double seconds) {
    int64_t start_ns = now_ns(), end_ns = start_ns + 1e9 * seconds;
    void *graph = bursts->graphs[variant];
    int status = 0;
    for (long launched = 0, next = 1; next > 0 && !status;) {
        for (long i = 0; i < next && !status; i++)
            status = graph ? cuGraphLaunch(graph, bursts->tools->stream) : issue_batch(bursts, variant);
        if (!status) status = cuCtxSynchronize();
        launched += next;
        double fitting = (double)(end_ns - now_ns()) * launched / (now_ns() - start_ns);
        next = fitting > 4 ? fitting / 2 : fitting + 0.5;
    }
    return status;
}

static int run_burst(const Bursts *bursts, Variant variant) {
    const Order *order = bursts->order;
    int64_t quiet_ns = now_ns();
    pause_for(order->lead_s);
    uint32_t earlier_correlation = last_correlation;
    int status = repeat_for(bursts, variant, order->burst_s);
    if (status) return status;
    int64_t ended_ns = now_ns();
    activity_flush(true);
    pause_for(order->trail_s - (now_ns() - ended_ns) / 1e9);
    report("burst\t%u\t%s\t%u\t%u\t%ld\t%ld", order->id, VARIANT_NAMES[variant], earlier_correlation, last_correlation,
           quiet_ns, now_ns());
    return 0;
}

int bursts_run(const Bursts *bursts) {
    int status = note_counters(bursts);
    if (!status) status = cuCtxSynchronize();
    for (Variant variant = WARM; variant <= last_variant(bursts) && !status; variant++)
        status = run_burst(bursts, variant);
    return status;
}
