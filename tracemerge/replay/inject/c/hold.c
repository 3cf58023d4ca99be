/* Match launches to the supervisor's orders, and hold the program's threads while the library's own thread serves one.
 *
 * CUPTI does not support most calls to the driver from inside a callback, so trials run on a thread of their own.
 */
#include "replay.h"

#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_ORDERS = 64,
    FLUSH_MS = 100,
    KEPT_FLUSHES = 10 /* with no trial, after which the backup's memory is freed */
};
/* A launch with no known predecessor, such as a graph's first, can never suit an order, and may come once a step.
 * It uses up as much patience as this many others. */
enum { FIRST_LAUNCH_COST = 30 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread bool is_ours;
atomic_bool finished, memory_ran_out;

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t working = PTHREAD_MUTEX_INITIALIZER; /* while the library's thread may call the driver */
static Order orders[MOST_ORDERS];
static int order_count, calls_under_way, wake = -1;
static pid_t process;

static Request request; /* the one that is being served */
static pthread_t requester;
static bool held; /* the program waits */
static bool surveying; /* the requester's own launch is being surveyed, so the request is served again after it */

void out_of_memory(void) {
    finished = true;
    if (!atomic_exchange(&memory_ran_out, true)) report("unable\thost memory\t");
}

/* The program never finds less memory free than it would without replay. */
void call_began(bool may_need_memory) {
    while (held || (may_need_memory && backup_context())) {
        if (!held) eventfd_write(wake, 1);
        pthread_cond_wait(&changed, &lock);
    }
    calls_under_way++;
}

static void call_ended(void) {
    if (!--calls_under_way && held) pthread_cond_broadcast(&changed);
}

/* Has the library's thread serve the request, and waits for that. */
static void hold_program(void) {
    held = true;
    call_ended();
    eventfd_write(wake, 1);
    call_began(false);
}

void call_returning(void) {
    if (surveying && !held && !finished && pthread_equal(requester, pthread_self())) hold_program();
    call_ended();
}

bool orders_wait(void) { return order_count > 0; }

/* The keys of the two kernels before a kernel. A copy or a memset is the same work wherever it comes, and has none. */
static void find_predecessors(const Operation *operations, size_t at, uint64_t keys[2]) {
    keys[0] = keys[1] = 0;
    if (operations[at].type != NODE_KERNEL) return;
    for (int found = 0; at-- && found < 2;)
        if (operations[at].type == NODE_KERNEL && !operations[at].disabled) keys[found++] = operations[at].key;
}

/* The position of the launched operation that suits an order best; among equals, any. -1 if the order is to wait. */
static long best_match(Order *order, const Launch *launch) {
    static unsigned seed = 1;
    const Operations *list = launch->operations;
    uint64_t before[2];
    long best = -1;
    int most_agreeing = -1, equals = 0;
    for (size_t at = launch->graph ? 0 : list->count - 1; at < list->count; at++) {
        if (list->items[at].key != order->key || list->items[at].disabled) continue;
        find_predecessors(list->items, at, before);
        int agreeing = 0;
        while (agreeing < 2 && before[agreeing] == order->before[agreeing]) agreeing++;
        if (agreeing > most_agreeing) {
            most_agreeing = agreeing;
            equals = 0;
        }
        if (agreeing == most_agreeing && rand_r(&seed) % ++equals == 0) best = at;
    }
    if (best < 0 || most_agreeing == 2 || (launch->graph && most_agreeing) || order->patience <= 0) return best;
    find_predecessors(list->items, best, before);
    order->patience -= before[0] ? 1 : FIRST_LAUNCH_COST;
    return -1;
}

static bool is_partitioned(void *stream) {
    void *green_context = NULL;
    return !cuStreamGetGreenCtx(stream, &green_context) && green_context;
}

/* Serves the first order that suits this launch. False if there is none. */
static bool serve_next(const Launch *launch, int device) {
    for (int i = 0; i < order_count && !held && !surveying && !finished; i++) {
        long position = orders[i].device == device ? best_match(&orders[i], launch) : -1;
        if (position < 0 || (!launch->graph && orders[i].skips-- > 0)) continue;
        request = (Request){orders[i], *launch, position, {0}, is_partitioned(launch->stream)};
        find_predecessors(launch->operations->items, position, request.before);
        requester = pthread_self();
        order_count--;
        memmove(orders + i, orders + i + 1, (order_count - i) * sizeof *orders);
        hold_program();
        return true;
    }
    return false;
}

/* A single launch serves one order, so that a kernel's trials sample several of its launches. A graph serves all. */
void offer(const Launch *launch) {
    int device;
    if (!order_count || cuCtxGetDevice(&device)) return;
    while (serve_next(launch, device) && launch->graph) continue;
}

static const char *serve_request(void) {
    struct timespec deadline = {time(NULL) + DRAIN_S, 0};
    pthread_mutex_lock(&lock);
    while (calls_under_way && !pthread_cond_timedwait(&changed, &lock, &deadline)) continue;
    bool alone = !calls_under_way, unsafe = finished || open_captures > 0 || (restoring && unrestorable);
    pthread_mutex_unlock(&lock);
    if (!surveying) report("holding\t%u\t%lu\t%lu", request.order.id, request.before[0], request.before[1]);
    if (unsafe) return "missed";
    if (!alone) return "undrained";
    return surveying ? finish_survey(&request) : run_trial(&request);
}

static void serve_and_release(void) {
    const char *outcome = serve_request();
    if (outcome != SURVEYING) report("released\t%u\t%s", request.order.id, outcome);
    pthread_mutex_lock(&lock);
    surveying = outcome == SURVEYING;
    held = false;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void give_memory_back(void) {
    free_kept_memory();
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void take_order(void) {
    Order order;
    if (!receive(&order)) order.flags = FINISH;
    pthread_mutex_lock(&lock);
    if (order.flags & FINISH)
        finished = true;
    else if (order.flags & CANCEL)
        order_count = 0;
    else if (order_count < MOST_ORDERS)
        orders[order_count++] = order;
    pthread_mutex_unlock(&lock);
    if (order.flags & CANCEL) give_memory_back();
}

/* A thread of the program has woken this one, for a trial or for memory. */
static void answer(void) {
    pthread_mutex_lock(&lock);
    bool is_held = held;
    pthread_mutex_unlock(&lock);
    if (is_held)
        serve_and_release();
    else
        give_memory_back();
}

static void *work(void *unused) {
    is_ours = true;
    struct pollfd sources[] = {{channel_descriptor(), POLLIN, 0}, {wake, POLLIN, 0}};
    int quiet_flushes = 0;
    for (bool going = true; going;) {
        int ready = poll(sources, 2, FLUSH_MS);
        eventfd_t count;
        pthread_mutex_lock(&working);
        if (ready > 0 && sources[0].revents && !finished)
            take_order();
        else if (ready > 0 && sources[1].revents && !eventfd_read(wake, &count))
            answer();
        else if (!ready)
            activity_flush(false);
        quiet_flushes = ready ? 0 : quiet_flushes + 1;
        pthread_mutex_lock(&lock);
        going = !finished || held;
        bool left_surveying = surveying;
        pthread_mutex_unlock(&lock);
        if (!going || quiet_flushes == KEPT_FLUSHES) give_memory_back();
        if (!going && left_surveying) report("released\t%u\tmissed", request.order.id);
        if (!going) activity_stop();
        pthread_mutex_unlock(&working);
    }
    return NULL;
}

/* The driver shuts down after this, so the library's thread must never call it again. */
static void at_exit(void) {
    if (getpid() != process) return;
    pthread_mutex_lock(&lock);
    bool was_finished = atomic_exchange(&finished, true);
    while (held) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    pthread_mutex_lock(&working);
    is_ours = true;
    if (!was_finished) activity_flush(true);
    backup_free(false);
    give_memory_back(); /* to any thread that waits for it */
}

/* A child that kept the socket open would hide its parent's end from the supervisor. */
static void in_forked_child(void) {
    finished = true;
    channel_close();
    backup_free(false);
}

bool hold_start(void) {
    process = getpid();
    wake = eventfd(0, EFD_CLOEXEC);
    sigset_t all, own; /* signals are the program's, so the new thread blocks them */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &own);
    pthread_t worker;
    bool started = wake >= 0 && !pthread_create(&worker, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &own, NULL);
    return started && !pthread_detach(worker) && !atexit(at_exit) && !pthread_atfork(NULL, NULL, in_forked_child);
}
