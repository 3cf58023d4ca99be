/* The library that `tracemerge replay` injects into a program. It traces the program's work for the supervisor, and
 * repeats the launches that the supervisor orders. ../protocol.py describes what the two exchange.
 *
 * calls.c follows the program's calls to the driver. When a launch matches an order, hold.c stops the program, and
 * trial.c carries the order out on the library's own thread: it saves the memory (backup.c), repeats the launch
 * (burst.c), and puts the memory back.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "containers.h"
#include "nvidia.h"

/* channel.c: the socket to the supervisor. */

enum {
    WITH_PREVIOUS = 1, /* repeat the kernel before it too */
    COLD = 2, /* add a burst with the cache evicted before each repeat, and one of evictions alone */
    HOST_MEMORY_ALLOWED = 4, /* it writes only its result to pinned memory, as the program's own launch will again */
    CANCEL = 8, /* no order: drop those that wait */
    FINISH = 16, /* no order: leave the program alone from now on */
    RESET = 32, /* put its counters back before each repeat */
    NEEDS_MEMSET = 64, /* it would hang unless a memset directly before it clears its flags */
};

typedef struct {
    uint32_t id, flags;
    uint64_t key, before[2]; /* what to repeat, and the two kernels that should precede it, the nearest first */
    int32_t device;
    int32_t patience; /* how many launches after other kernels to let pass */
    int32_t skips; /* and how many that would suit, outside graphs */
    double launch_s, lead_s, burst_s, trail_s; /* one launch's duration; idle time, burst and idle time */
} Order;

const char *setting(const char *name);
bool channel_open(void);
void channel_close(void);
int channel_descriptor(void);
void send_work(const void *records, size_t bytes);
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool receive(Order *order);

/* activity.c: CUPTI's records. A key is equal for equal work in every run, and is never 0. */

enum { DIRECTION_MEMSET = 0 };
uint64_t kernel_key(const char *name, const unsigned grid[3], const unsigned block[3]);
uint64_t transfer_key(uint32_t direction, uint64_t bytes);
int activity_start(void);
void activity_stop(void);
void activity_flush(bool forced);

/* operations.c: launches, memsets and copies that can be issued again. */

typedef struct {
    size_t offset, bytes;
} Parameter;

typedef struct {
    const char *name;
    bool is_kernel; /* its handle is a CUkernel, and not a CUfunction */
    bool forbidden;
    size_t bytes; /* of all parameters */
    LIST(Parameter) parameters;
} Function;

enum { MOST_ATTRIBUTES = 8 };
extern const int KEPT_ATTRIBUTES[MOST_ATTRIBUTES];

/* Besides a kernel, a memset or a copy, an operation can be a graph's node that cannot be issued by itself. */
enum { NODE_OPAQUE = -1 };

typedef struct {
    int type;
    void *place; /* the stream that it was launched on, or the graph's node that it comes from */
    bool disabled;
    uint64_t key; /* 0 if it cannot be ordered */
    union {
        struct {
            void *handle, *context; /* only a graph's node names its context */
            const Function *function;
            Shape shape;
            uint64_t *arguments; /* padded to whole words */
            unsigned attribute_count;
            Attribute attributes[MOST_ATTRIBUTES];
        };
        Memset set;
        Memcpy copy;
    };
} Operation;
typedef LIST(Operation) Operations;

void functions_forget(void);
/* Each returns the new operation, or NULL. */
Operation *append_kernel(Operations *list, void *place, const KernelNode *launch);
Operation *append_memset(Operations *list, void *place, const Memset *set);
Operation *append_copy(Operations *list, void *place, const Memcpy *copy);
Operation *append_duplicate(Operations *list, const Operation *operation);
void keep_attribute(Operation *kernel, const Attribute *attribute);
void remove_operations(Operations *list, size_t first, size_t count);
void free_operations(Operations *list);
size_t argument_words(const Operation *operation);
size_t memset_bytes(const Memset *set);
bool reaches_outside(const Operation *operation, int device, bool pinned_allowed);
int issue(const Operation *operation, void *stream);

/* graphs.c: what each instantiated graph, or "executable", would run. */

const void *node_parameters(const AnyNode *node);
void graph_set(void *executable, void *graph);
void graph_set_node(void *executable, void *node, int type, const void *parameters);
void graph_enable_node(void *executable, void *node, bool enabled);
void graph_forget(void *executable);
const Operations *graph_operations(void *executable);

/* memory.c: which of the GPU's memory is the program's. */

static inline bool could_be_address(uint64_t value) { return value >> 32 && !(value >> 57); }
void memory_track(Range range);
void memory_unmap(Range range);
void memory_free(uint64_t address);
/* MEMORY_HOST for pinned memory, MEMORY_DEVICE, or 0 if CUDA does not know the address. */
int memory_type(uint64_t address);
bool is_on_device(uint64_t address, int device);
bool find_allocation(uint64_t address, int device, Range *allocation);
bool add_allocations(Ranges *ranges, int device);
bool add_operands(Ranges *ranges, const Operations *operations, int device);

/* modules.c: what a module's code can change besides allocations. */

void module_loaded(const char *cubin, size_t bytes);
bool uses_heap(const char *kernel);
bool add_variables(Ranges *ranges, const Operations *operations);

/* host.c: ordinary host memory, which some GPUs can write to. */

typedef struct {
    Range original, reserved;
    uint64_t address; /* where it stands in for the original's first byte */
} Decoy;

typedef struct {
    Ranges writable; /* empty if the GPU cannot reach it */
    LIST(Decoy) decoys;
} HostMemory;

bool host_memory_read(HostMemory *host, int device);
bool has_host_parameter(const HostMemory *host, const Operation *operation);
bool redirect_to_decoys(HostMemory *host, Operation *operation);
bool decoys_were_used(const HostMemory *host);
bool watch_low_addresses(const HostMemory *host, const Operations *operations, bool *any);
bool watched_memory_changed(void);
void host_memory_release(HostMemory *host);

/* tools.c: the library's own stream and kernels in one context. */

typedef struct {
    void *context, *stream, *evict, *checksum, *combine, *reset;
    int multiprocessors, cache_bytes;
} Tools;

typedef struct {
    uint64_t address;
    uint32_t value, unused;
} Word;

const Tools *tools_for(void *context, int device);
void tools_forget(void);
int launch_eviction(const Tools *tools, Range buffer);
int launch_checksums(const Tools *tools, uint64_t chunks, uint64_t sums, uint64_t count);
int launch_combining(const Tools *tools, uint64_t jobs, uint64_t count, uint64_t width);
int launch_reset(const Tools *tools, uint64_t words, uint64_t count);

/* backup.c: saving and restoring the GPU's memory. */

typedef enum { SAVED, TOO_LARGE, NOT_SAVED } Saving;
bool copy_fits(const Ranges *ranges);
/* If this gives NOT_SAVED, the supervisor has been told why. */
Saving backup_save(const Tools *tools, const Ranges *ranges, uint64_t expected_change_bytes);
/* Returns NULL, or why the memory is not as it was. That is OVERFLOWED if more had changed than parity can undo. */
extern const char OVERFLOWED[];
const char *backup_restore(const Tools *tools);
/* The context in which memory is kept for the next backup, or NULL. Freeing it waits for the GPU's work to end. */
void *backup_context(void);
bool backup_holds(uint64_t address);
void backup_free(bool can_wait);
/* Between these two the program runs one launch. The second is false if it cannot tell how much that changed. */
bool survey_begin(const Tools *tools, const Ranges *allocations);
bool survey_end(const Tools *tools, const Ranges *allocations, uint64_t *changed_bytes);

/* burst.c: repeating a launch. */

typedef struct {
    const Order *order;
    const Tools *tools;
    const Operation *repeated; /* the last is the one to measure, and the others prepare for it */
    size_t count;
    bool in_graphs; /* or else they are issued one by one */
    Ranges counters; /* put back before each repeat */
    uint64_t counter_words; /* on the GPU */
    Range eviction_buffer;
    void *graphs[3]; /* by variant */
} Bursts;

extern __thread uint32_t last_correlation; /* of the library's latest call on this thread */
void pause_for(double seconds);
int bursts_prepare(Bursts *bursts);
int bursts_run(const Bursts *bursts);
void bursts_release(Bursts *bursts);

/* trial.c: carrying out an order. */

/* What the program is about to launch: a whole graph, or else only the last of the operations. */
typedef struct {
    void *context, *stream, *graph;
    const Operations *operations;
} Launch;

typedef struct {
    Order order;
    Launch launch;
    size_t position; /* of the operation to repeat */
    uint64_t before[2]; /* the keys of the two kernels that really precede it */
    bool partitioned; /* its stream has only some of the GPU's multiprocessors */
} Request;

extern bool restoring;
void free_kept_memory(void);
extern const char SURVEYING[];
/* Both return the outcome for the supervisor. After SURVEYING, the program's own launch must run, and then the second.
 */
const char *run_trial(const Request *request);
const char *finish_survey(const Request *request);

/* hold.c: stopping the program. One lock guards the orders, the recent launches, the graphs and the allocations. */

enum { DRAIN_S = 5 }; /* how long the program's calls and work may take to end by themselves */
extern pthread_mutex_t lock;
extern __thread bool is_ours; /* this thread's calls are the library's, not the program's */
extern atomic_bool finished, memory_ran_out;
extern int open_captures;
extern bool unrestorable; /* the supervisor has been told, but its earlier orders may still wait here */
bool hold_start(void);
/* These are called with the lock, as a call of the program enters and leaves the driver. */
void call_began(bool may_need_memory);
void call_returning(void);
bool orders_wait(void);
void offer(const Launch *launch);
