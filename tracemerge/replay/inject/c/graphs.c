/* What each instantiated graph would run, as one list of operations. The driver has no call that tells. */
#include "replay.h"

#include <search.h>

typedef struct { void *executable; Operations operations; bool allocates; } Graph;
typedef struct { void *handle; size_t number, depth; } Node;
static void *graphs;

/* Both structures begin with their handle. */
static int by_handle(const void *one, const void *other) {
    const void *a = *(void *const *)one, *b = *(void *const *)other;
    return (a > b) - (a < b);
}

static int by_depth(const void *one, const void *other) {
    const Node *a = one, *b = other;
    return a->depth != b->depth ? (a->depth > b->depth) - (a->depth < b->depth)
                                : (a->number > b->number) - (a->number < b->number);
}

static Graph *find(void *executable) {
    Graph **found = tfind(&executable, &graphs, by_handle);
    return found ? *found : NULL;
}

/* A graph's nodes, each after all that it depends on. */
static Node *sorted_nodes(void *graph, size_t *count) {
    size_t edges = 0;
    if (cuGraphGetNodes(graph, NULL, count) || !*count || cuGraphGetEdges_v2(graph, NULL, NULL, NULL, &edges))
        return *count = 0, NULL;
    void **handles = calloc(*count + 3 * edges, sizeof(void *)), **from = handles + *count, **to = from + edges;
    Node *nodes = calloc(*count, sizeof *nodes);
    if (cuGraphGetNodes(graph, handles, count) ||
        (edges && cuGraphGetEdges_v2(graph, from, to, (uint64_t *)(to + edges), &edges)))
        *count = edges = 0;
    for (size_t i = 0; i < *count; i++) nodes[i] = (Node){handles[i], i, 0};
    qsort(nodes, *count, sizeof *nodes, by_handle);
    for (bool deepened = true; deepened;) {
        deepened = false;
        for (size_t i = 0; i < edges; i++) {
            Node *earlier = bsearch(from + i, nodes, *count, sizeof *nodes, by_handle);
            Node *later = bsearch(to + i, nodes, *count, sizeof *nodes, by_handle);
            if (earlier && later && later->depth <= earlier->depth) later->depth = earlier->depth + 1, deepened = true;
        }
    }
    qsort(nodes, *count, sizeof *nodes, by_depth);
    free(handles);
    return nodes;
}

static void add_nodes(Graph *into, void *graph, void *place);

/* Nodes that wait, signal, branch or call the host are left out. */
static Operation *add_node(Graph *into, int type, const void *parameters, void *place) {
    if (type == NODE_KERNEL) return append_kernel(&into->operations, place, parameters);
    if (type == NODE_MEMSET) append(&into->operations, type, place)->memset = *(const Memset *)parameters;
    if (type == NODE_MEMCPY) append(&into->operations, type, place)->memcpy = *(const Memcpy *)parameters;
    if (type == NODE_GRAPH) add_nodes(into, *(void *const *)parameters, place);
    into->allocates |= type == NODE_MEMORY_ALLOCATION;
    return NULL;
}

/* A child graph's operations all have the `place` of the node that holds it. */
static void add_nodes(Graph *into, void *graph, void *place) {
    size_t count;
    Node *nodes = sorted_nodes(graph, &count);
    for (size_t i = 0; i < count; i++) {
        void *node = nodes[i].handle;
        union { KernelNode kernel; Memset memset; Memcpy memcpy; void *graph; } read = {0};
        int type, status = cuGraphNodeGetType(node, &type);
        if (!status && type == NODE_KERNEL) status = cuGraphKernelNodeGetParams_v2(node, &read.kernel);
        if (!status && type == NODE_MEMSET) status = cuGraphMemsetNodeGetParams(node, &read.memset);
        if (!status && type == NODE_MEMCPY) status = cuGraphMemcpyNodeGetParams(node, &read.memcpy);
        if (!status && type == NODE_GRAPH) status = cuGraphChildGraphNodeGetGraph(node, &read.graph);
        Operation *kernel = status ? NULL : add_node(into, type, &read, place ? place : node);
        for (int k = 0; kernel && k < MOST_ATTRIBUTES; k++) {
            Attribute attribute = {.id = KEPT_ATTRIBUTES[k]};
            if (!cuGraphKernelNodeGetAttribute(node, attribute.id, attribute.value)) keep_attribute(kernel, &attribute);
        }
    }
    free(nodes);
}

void graph_set(void *executable, void *graph) {
    Graph *made = calloc(1, sizeof *made), *old = find(executable);
    made->executable = executable;
    add_nodes(made, graph, NULL);
    /* After an update from another graph, the program still names nodes by the first one's handles. */
    for (size_t i = 0; old && old->operations.count == made->operations.count && i < old->operations.count; i++) {
        made->operations.items[i].place = old->operations.items[i].place;
        made->operations.items[i].disabled = old->operations.items[i].disabled;
    }
    graph_forget(executable);
    tsearch(made, &graphs, by_handle);
}

void graph_set_node(void *executable, void *node, int type, const void *parameters) {
    Graph *graph = find(executable), update = {0};
    if (!graph) return;
    add_node(&update, type, parameters, node);
    size_t next = 0;
    for (size_t i = 0; i < graph->operations.count && next < update.operations.count; i++) {
        Operation old = graph->operations.items[i], *new = &update.operations.items[next];
        if (old.place != node) continue;
        new->disabled = old.disabled;
        for (unsigned k = 0; type == NODE_KERNEL && old.type == type && k < old.attribute_count; k++)
            keep_attribute(new, &old.attributes[k]);
        graph->operations.items[i] = *new, *new = old, next++;
    }
    remove_operations(&update.operations, 0, update.operations.count);
    free(update.operations.items);
}

void graph_enable_node(void *executable, void *node, bool enabled) {
    Graph *graph = find(executable);
    for (size_t i = 0; graph && i < graph->operations.count; i++)
        if (graph->operations.items[i].place == node) graph->operations.items[i].disabled = !enabled;
}

void graph_forget(void *executable) {
    Graph *graph = find(executable);
    if (!graph) return;
    tdelete(graph, &graphs, by_handle);
    remove_operations(&graph->operations, 0, graph->operations.count);
    free(graph->operations.items), free(graph);
}

/* Memory that a graph allocates exists only while it runs, so its kernels cannot be issued outside it. */
const Operations *graph_operations(void *executable) {
    Graph *graph = find(executable);
    return graph && !graph->allocates ? &graph->operations : NULL;
}
