/* Carry out one order while the program is held: check that it is safe, save the memory, repeat, and restore. */
#include "replay.h"

#include <time.h>

enum {
    SMALL_MEMSET_BYTES = 1 << 20, /* one up to this size, directly before a kernel, is taken to clear its flags */
    COUNTER_MEMSET_BYTES = 16 << 10, /* one up to this size, a little earlier, may have cleared its counters */
    COUNTER_DISTANCE = 16, /* that many operations earlier at most */
    COUNTER_BYTES = 64, /* and so many bytes at each pointer among its arguments may be counters too */
};

typedef struct {
    const Request *request;
    HostMemory host;
    Operations operations; /* the library's own copies of all that it will issue. The last is the one to measure */
    size_t earlier; /* so many run once beforehand. In a graph that gives the kernel its real inputs */
    size_t repeated; /* so many, at the end, are repeated */
    Ranges memory; /* all that has to be put back */
    Bursts bursts;
} Trial;

/* What the program's own launch was seen to do, where a trial's safety hangs on that. */
typedef struct {
    bool of_gpu, of_host; /* which memory was compared before and after it */
    uint64_t changed_bytes; /* on the GPU */
    bool changed_host;
} Survey;

bool restoring;
const char SURVEYING[] = "surveying";
static Map surveys; /* by site or graph */
static Survey begun;

static void *synchronize(void *context) {
    is_ours = true;
    return (void *)(intptr_t)(cuCtxSetCurrent(context) || cuCtxSynchronize());
}

/* Waits for the program's earlier work. False if it does not end, as when it waits for the held program. */
static bool drain(void *context) {
    pthread_t waiter;
    void *failed;
    struct timespec deadline = {time(NULL) + DRAIN_S, 0};
    if (pthread_create(&waiter, NULL, synchronize, context)) return false;
    if (!pthread_timedjoin_np(waiter, &failed, &deadline)) return !failed;
    pthread_detach(waiter);
    return false;
}

void free_kept_memory(void) {
    void *context = backup_context();
    if (context) backup_free(!cuCtxSetCurrent(context) && drain(context));
}

static const Operation *operation_at(const Request *request, size_t position) {
    return &request->launch.operations->items[position];
}

static bool is_safe(const Trial *trial, const Operation *operation, bool pinned_allowed) {
    return !operation->disabled && !reaches_outside(operation, trial->request->order.device, pinned_allowed) &&
           !has_host_parameter(&trial->host, operation);
}

static bool is_in_other_context(const Request *request, const Operation *operation) {
    return operation->type == NODE_KERNEL && operation->context && operation->context != request->launch.context;
}

static bool clears_argument(const Operation *before, const Operation *kernel) {
    for (size_t i = 0; before->type == NODE_MEMSET && i < argument_words(kernel); i++)
        if (kernel->arguments[i] - before->set.address < memset_bytes(&before->set)) return true;
    return false;
}

/* Where the repeated operations begin: at the memsets that clear the kernel's flags, or at the kernel before it. */
static size_t first_repeated(const Trial *trial) {
    const Request *request = trial->request;
    const Order *order = &request->order;
    const Operation *measured = operation_at(request, request->position);
    bool wants_kernel = order->flags & WITH_PREVIOUS;
    size_t first = request->position;
    for (; first && measured->type == NODE_KERNEL; first--) {
        const Operation *before = operation_at(request, first - 1);
        bool wanted = false;
        if (before->type == NODE_MEMSET) {
            wanted = memset_bytes(&before->set) <= SMALL_MEMSET_BYTES ||
                     (order->flags & NEEDS_MEMSET && clears_argument(before, measured));
        } else if (before->type == NODE_KERNEL) {
            wanted = wants_kernel && before->key == order->before[0];
            wants_kernel = false;
        }
        if (!wanted || !is_safe(trial, before, false)) break;
    }
    return first;
}

/* Returns NULL, or why the operation must not be repeated. */
static const char *find_refusal(const Trial *trial, size_t first) {
    const Request *request = trial->request;
    const Operation *measured = operation_at(request, request->position);
    if (request->partitioned || is_in_other_context(request, measured)) return "partitioned";
    if (!is_safe(trial, measured, request->order.flags & HOST_MEMORY_ALLOWED)) return "waits";
    for (size_t i = 0; request->launch.graph && i < request->position; i++)
        if (operation_at(request, i)->type == NODE_OPAQUE) return "follows";
    bool is_cleared = first < request->position && clears_argument(measured - 1, measured);
    return request->order.flags & NEEDS_MEMSET && !is_cleared ? "communication" : NULL;
}

static const char *copy_operations(Trial *trial, size_t first) {
    const Request *request = trial->request;
    for (size_t i = request->launch.graph ? 0 : first; i <= request->position; i++) {
        const Operation *original = operation_at(request, i);
        if (i < first && (!is_safe(trial, original, false) || is_in_other_context(request, original))) continue;
        Operation *own = append_duplicate(&trial->operations, original);
        if (!own) return "missed";
        if (!redirect_to_decoys(&trial->host, own)) return "waits";
    }
    trial->earlier = request->launch.graph ? trial->operations.count - 1 : 0;
    trial->repeated = request->position - first + 1;
    return NULL;
}

/* Adds the whole words of a range, as far as they lie in its allocation. */
static bool add_counters(Ranges *counters, Range wanted, int device) {
    Range allocation;
    if (!find_allocation(wanted.address, device, &allocation)) return true;
    uint64_t end = wanted.address + wanted.bytes, allocation_end = allocation.address + allocation.bytes;
    uint64_t first_word = (wanted.address + 3) / 4, end_word = (end < allocation_end ? end : allocation_end) / 4;
    return end_word <= first_word || ranges_add(counters, (Range){4 * first_word, 4 * (end_word - first_word)});
}

/* A kernel whose blocks draw their work from a counter has none left when it is repeated. Which words are counters is
 * a guess, but a harmless one: they only get the values that the program's own launch would find. */
static bool find_counters(const Request *request, Ranges *counters) {
    const Operation *kernel = operation_at(request, request->position);
    int device = request->order.device;
    for (size_t back = 1; back <= COUNTER_DISTANCE && back <= request->position; back++) {
        const Memset *set = &(kernel - back)->set;
        if ((kernel - back)->type != NODE_MEMSET || set->height != 1 || memset_bytes(set) > COUNTER_MEMSET_BYTES)
            continue;
        if (!add_counters(counters, (Range){set->address, memset_bytes(set)}, device)) return false;
    }
    for (size_t i = 0; i < argument_words(kernel); i++)
        if (!add_counters(counters, (Range){kernel->arguments[i], COUNTER_BYTES}, device)) return false;
    return true;
}

static uint64_t survey_key(const Request *request) {
    if (request->launch.graph) return (uintptr_t)request->launch.graph;
    return hash_bytes(request->order.key, request->before, sizeof request->before);
}

/* The program's state is lost, so it must not go on. The supervisor ends it, unless that has gone itself. */
static void give_up(const Order *order, const char *event, const char *error) {
    report("%s\t%u\t%s", event, order->id, error);
    pause_for(DRAIN_S);
    abort();
}

static void run_repeats(const Trial *trial) {
    const Order *order = &trial->request->order;
    int status = 0;
    report("repeating\t%u", order->id);
    for (size_t i = 0; i < trial->earlier && !status; i++)
        status = issue(&trial->operations.items[i], trial->bursts.tools->stream);
    if (!status) status = bursts_run(&trial->bursts);
    if (status) give_up(order, "fault", driver_error(status));
    report("repeated\t%u", order->id);
}

/* Returns NULL once the repeats can be undone, or else the trial's outcome. */
static const char *save_memory(Trial *trial) {
    const Tools *tools = trial->bursts.tools;
    int device = trial->request->order.device;
    Ranges *memory = &trial->memory;
    if (!add_allocations(memory, device) || !add_variables(memory, &trial->operations) ||
        !add_operands(memory, &trial->operations, device))
        return "missed";
    begun = (Survey){.of_gpu = !copy_fits(memory)};
    if (!watch_low_addresses(&trial->host, &trial->operations, &begun.of_host)) return "missed";
    const Survey *known = map_get(&surveys, survey_key(trial->request));
    Survey survey = known ? *known : (Survey){0};
    if (survey.changed_host) return "waits";
    if ((begun.of_gpu && !survey.of_gpu) || (begun.of_host && !survey.of_host)) {
        memory->count = 0;
        bool ready = !begun.of_gpu || (add_allocations(memory, device) && survey_begin(tools, memory));
        return ready ? SURVEYING : "missed";
    }
    Saving saving = backup_save(tools, memory, survey.changed_bytes);
    if (saving == TOO_LARGE) return "large";
    return saving == SAVED ? NULL : "missed";
}

static const char *carry_out(Trial *trial) {
    const Request *request = trial->request;
    const Order *order = &request->order;
    if (backup_context() != request->launch.context) free_kept_memory();
    if (cuCtxSetCurrent(request->launch.context)) return "unlaunchable";
    if (!host_memory_read(&trial->host, order->device)) return "waits";
    size_t first = first_repeated(trial);
    const char *outcome = find_refusal(trial, first);
    if (!outcome) outcome = copy_operations(trial, first);
    if (outcome) return outcome;
    if (!drain(request->launch.context)) return "undrained";

    Bursts *bursts = &trial->bursts;
    *bursts = (Bursts){
        .order = order,
        .tools = tools_for(request->launch.context, order->device),
        .repeated = trial->operations.items + trial->operations.count - trial->repeated,
        .count = trial->repeated,
        /* In a graph, the driver may copy and set memory by other means than on a stream. */
        .in_graphs = request->launch.graph || operation_at(request, request->position)->type == NODE_KERNEL,
    };
    if (order->flags & RESET && !find_counters(request, &bursts->counters)) return "missed";
    if (!bursts->tools || bursts_prepare(bursts)) return "unlaunchable";
    activity_flush(true);
    if (memory_ran_out) return "missed"; /* an allocation of the program's may then be unknown */

    outcome = restoring ? save_memory(trial) : NULL;
    if (outcome) return outcome;
    run_repeats(trial);
    const char *problem = restoring ? backup_restore(bursts->tools) : NULL;
    if (problem) give_up(order, problem == OVERFLOWED ? "overflow" : "unrestored", problem);
    return decoys_were_used(&trial->host) ? "waits" : "measured";
}

const char *run_trial(const Request *request) {
    Trial trial = {.request = request};
    const char *outcome = carry_out(&trial);
    bursts_release(&trial.bursts);
    free(trial.memory.items);
    free_operations(&trial.operations);
    host_memory_release(&trial.host);
    return outcome;
}

const char *finish_survey(const Request *request) {
    int device = request->order.device;
    if (!drain(request->launch.context)) return "undrained";
    begun.changed_host = watched_memory_changed();
    const Tools *tools = tools_for(request->launch.context, device);
    Ranges allocations = {0};
    bool complete = !begun.of_gpu || (tools && add_allocations(&allocations, device) &&
                                      survey_end(tools, &allocations, &begun.changed_bytes));
    free(allocations.items);
    Survey *old = map_get(&surveys, survey_key(request)), *made = complete ? duplicate(&begun, sizeof begun) : NULL;
    bool kept = made && map_set(&surveys, survey_key(request), made);
    free(kept ? old : made);
    return kept ? "surveyed" : "missed";
}
