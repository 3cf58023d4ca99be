/* The library that `tracemerge replay` injects. It traces the program's work for the supervisor, and repeats the
 * launches that the supervisor orders. It decides nothing itself. ../protocol.py describes what the two exchange.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "nvidia.h"

/* channel.c */
enum { WITH_PREVIOUS = 1, COLD = 2, HOST_MEMORY_ALLOWED = 4, CANCEL = 8, FINISH = 16 };
typedef struct {
    uint32_t id, flags;
    uint64_t key, before[2]; /* the kernel, and the two that should precede it, the nearest first */
    int32_t device, patience; /* how many launches with other predecessors to let pass */
    double launch_s, lead_s, burst_s, trail_s; /* how long one launch takes, and the parts of a burst */
} Order;

const char *setting(const char *name);
int channel_open(void);
void send_work(const void *records, size_t bytes);
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool receive(Order *order);

/* activity.c */
uint64_t key_of(const char *name, const unsigned grid[3], const unsigned block[3]);
int activity_start(void);
void activity_stop(void);
void activity_flush(bool forced);

/* operations.c */
typedef struct { const char *name; bool is_kernel, forbidden; size_t count, bytes, *offsets, *sizes; } Function;
enum { MOST_ATTRIBUTES = 5 };
extern const int KEPT_ATTRIBUTES[MOST_ATTRIBUTES];

typedef struct {
    int type; /* NODE_KERNEL, NODE_MEMSET or NODE_MEMCPY */
    void *place; /* the stream that it was launched on, or the graph node that it comes from */
    bool disabled;
    uint64_t key; /* of a kernel; otherwise 0 */
    union {
        struct {
            void *handle;
            const Function *function;
            Shape shape;
            char *arguments;
            unsigned attribute_count;
            Attribute attributes[MOST_ATTRIBUTES];
        };
        Memset memset;
        Memcpy memcpy;
    };
} Operation;
typedef struct { Operation *items; size_t count, room; } Operations;

void functions_forget(void);
Operation *append(Operations *list, int type, void *place);
Operation *append_kernel(Operations *list, void *place, const KernelNode *launch);
void keep_attribute(Operation *kernel, const Attribute *attribute);
void remove_operations(Operations *list, size_t first, size_t count);
bool waits_for_others(const Operation *operation, int device, bool host_allowed);
int issue(const Operation *operation, void *stream);

/* graphs.c. An `executable` is an instantiated graph. */
void graph_set(void *executable, void *graph);
void graph_set_node(void *executable, void *node, int type, const void *parameters);
void graph_enable_node(void *executable, void *node, bool enabled);
void graph_forget(void *executable);
const Operations *graph_operations(void *executable);

/* memory.c and modules.c */
typedef struct { uint64_t address, bytes; } Range;
typedef struct { Range *items; size_t count, room; } Ranges;
typedef struct { Ranges ranges; uint64_t address; } Backup;

static inline bool could_be_address(uint64_t value) { return value >> 32 && !(value >> 57); }
void add_range(Ranges *list, uint64_t address, uint64_t bytes);
void memory_track(uint64_t address, uint64_t bytes);
void memory_forget(uint64_t address, uint64_t bytes);
bool is_on_device(uint64_t address, int device);
bool memory_save(Backup *backup, const Operation *operations, size_t count, int device, void *stream);
int memory_restore(Backup *backup, void *stream);
void module_loaded(const char *cubin, size_t bytes);
bool uses_heap(const char *kernel);
void add_variables(Ranges *ranges, const Operation *operations, size_t count);

/* burst.c */
typedef struct {
    Order order;
    void *context;
    const Operation *operations; /* in the order of their launch, up to and including the kernel to repeat */
    size_t count;
    bool pending; /* those before the kernel have not run yet, as in a graph that is about to be launched */
} Request;

extern bool restoring;
extern __thread uint32_t last_correlation;
const char *serve(const Request *request);
void contexts_forget(void);

/* hold.c. One lock guards the orders, the recent launches and the graphs. */
extern pthread_mutex_t lock;
extern __thread bool is_ours; /* this thread's calls are the library's, not the program's */
enum { DRAIN_S = 5 };
extern bool finished;
extern int open_captures;
extern bool unrestorable; /* the supervisor has been told, but its earlier orders may still wait here */
bool hold_start(int socket);
void call_began(void);
void call_ended(void);
void offer(void *context, const Operations *operations, bool is_graph);
