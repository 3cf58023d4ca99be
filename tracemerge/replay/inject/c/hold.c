/* Match launches to the supervisor's orders, and hold the program's threads while the library's own thread serves one.
 *
 * CUPTI does not support calls to the driver from inside a callback, so bursts run on a thread of their own.
 */
#include "replay.h"

#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum { MOST_ORDERS = 64, FLUSH_MS = 100 };
/* A launch with no known predecessor, such as a graph's first, can never suit an order, and may come once a step.
 * It uses up as much patience as this many others. */
enum { FIRST_LAUNCH_COST = 30 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread bool is_ours;
bool finished;

static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t working = PTHREAD_MUTEX_INITIALIZER; /* while the library's thread may call the driver */
static Order orders[MOST_ORDERS];
static int order_count, calls_under_way, channel, wake;
static const Request *held; /* the program waits while this is set */
static pid_t process;

void call_began(void) {
    while (held) pthread_cond_wait(&changed, &lock);
    calls_under_way++;
}

void call_ended(void) {
    if (!--calls_under_way && held) pthread_cond_broadcast(&changed);
}

/* The keys of the two kernels before an operation. */
static void predecessors(const Operation *operations, size_t at, uint64_t keys[2]) {
    keys[0] = keys[1] = 0;
    for (int found = 0; at-- && found < 2;)
        if (operations[at].key && !operations[at].disabled) keys[found++] = operations[at].key;
}

/* Of the operations from `first` on, the one that suits an order best; among equals, any. -1 if there is none. */
static long best_match(Order *order, const Operations *list, size_t first, bool is_graph) {
    static unsigned seed = 1;
    long best = -1;
    int best_score = -1, equals = 0;
    for (size_t at = first; at < list->count; at++) {
        if (list->items[at].key != order->key || list->items[at].disabled) continue;
        uint64_t before[2];
        predecessors(list->items, at, before);
        int score = before[0] != order->before[0] ? 0 : before[1] != order->before[1] ? 1 : 2;
        if (score > best_score) best_score = score, equals = 0;
        if (score == best_score && rand_r(&seed) % ++equals == 0) best = at;
    }
    if (best < 0 || best_score == 2 || (is_graph && best_score) || order->patience <= 0) return best;
    uint64_t before[2];
    predecessors(list->items, best, before);
    order->patience -= before[0] ? 1 : FIRST_LAUNCH_COST;
    return -1;
}

/* The program is about to launch these: a whole graph, or else only the last. Called with the lock, within a call. */
void offer(void *context, const Operations *list, bool is_graph) {
    int device;
    if (!order_count || cuCtxGetDevice(&device)) return;
    for (int i = 0; i < order_count && !held && !finished; i++) {
        size_t first = is_graph ? 0 : list->count - 1;
        long at = orders[i].device == device ? best_match(&orders[i], list, first, is_graph) : -1;
        if (at < 0) continue;
        Request request = {orders[i], context, list->items, at + 1, is_graph};
        memmove(orders + i, orders + i + 1, (--order_count - i) * sizeof *orders), i--;
        held = &request;
        call_ended();
        eventfd_write(wake, 1);
        call_began();
        if (!is_graph) return; /* one burst for each launch, so that a kernel's bursts sample several */
    }
}

static void serve_held(void) {
    struct timespec deadline = {time(NULL) + DRAIN_S, 0};
    pthread_mutex_lock(&lock);
    while (calls_under_way && !pthread_cond_timedwait(&changed, &lock, &deadline)) {}
    bool alone = !calls_under_way, unsafe = open_captures > 0 || (restoring && unrestorable);
    pthread_mutex_unlock(&lock);
    uint64_t before[2];
    predecessors(held->operations, held->count - 1, before);
    report("holding\t%u\t%lu\t%lu", held->order.id, before[0], before[1]);
    report("released\t%u\t%s", held->order.id, finished || unsafe ? "missed" : alone ? serve(held) : "undrained");
    pthread_mutex_lock(&lock);
    held = NULL;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void take_order(void) {
    Order order;
    bool received = receive(&order);
    pthread_mutex_lock(&lock);
    if (!received || order.flags & FINISH) finished = true;
    else if (order.flags & CANCEL) order_count = 0;
    else if (order_count < MOST_ORDERS) orders[order_count++] = order;
    pthread_mutex_unlock(&lock);
}

static void *work(void *unused) {
    is_ours = true;
    struct pollfd sources[] = {{channel, POLLIN, 0}, {wake, POLLIN, 0}};
    for (bool going = true; going;) {
        int ready = poll(sources, 2, FLUSH_MS);
        eventfd_t count;
        pthread_mutex_lock(&working);
        if (ready > 0 && sources[0].revents && !finished) take_order();
        else if (ready > 0 && sources[1].revents && !eventfd_read(wake, &count)) serve_held();
        else if (!ready) activity_flush(false);
        pthread_mutex_lock(&lock);
        going = !finished || held;
        pthread_mutex_unlock(&lock);
        if (!going) activity_stop();
        pthread_mutex_unlock(&working);
    }
    return NULL;
}

/* The driver shuts down after this, so the library's thread must never call it again. */
static void at_exit(void) {
    if (getpid() != process) return;
    pthread_mutex_lock(&lock);
    bool was_finished = finished;
    finished = true;
    while (held) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    pthread_mutex_lock(&working);
    is_ours = true;
    if (!was_finished) activity_flush(true);
}

static void in_forked_child(void) { finished = true, close(channel); }

bool hold_start(int socket) {
    channel = socket, wake = eventfd(0, EFD_CLOEXEC), process = getpid();
    sigset_t all, own; /* signals are the program's */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &own);
    pthread_t worker;
    bool started = wake >= 0 && !pthread_create(&worker, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &own, NULL);
    return started && !pthread_detach(worker) && !atexit(at_exit) && !pthread_atfork(NULL, NULL, in_forked_child);
}
