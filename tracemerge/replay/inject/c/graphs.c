/* What each instantiated graph would run, as one list of operations. The driver has no call that tells. */
#include "replay.h"

typedef struct {
    Operations operations;
    bool allocates;
} Graph;

typedef struct {
    void *handle;
    size_t number; /* in the driver's list */
    size_t depth; /* the longest chain of nodes that it waits for */
} Node;

static Map graphs; /* by executable */

static int compare(uint64_t a, uint64_t b) { return (a > b) - (a < b); }

static int by_handle(const void *one, const void *other) {
    return compare((uintptr_t)((const Node *)one)->handle, (uintptr_t)((const Node *)other)->handle);
}

static int by_depth(const void *one, const void *other) {
    const Node *a = one, *b = other;
    return a->depth != b->depth ? compare(a->depth, b->depth) : compare(a->number, b->number);
}

static void sort_by_dependence(Node *nodes, size_t count, void **from, void **to, size_t edges) {
    qsort(nodes, count, sizeof *nodes, by_handle);
    for (bool deepened = true; deepened;) {
        deepened = false;
        for (size_t i = 0; i < edges; i++) {
            Node *earlier = bsearch(&(Node){.handle = from[i]}, nodes, count, sizeof *nodes, by_handle);
            Node *later = bsearch(&(Node){.handle = to[i]}, nodes, count, sizeof *nodes, by_handle);
            if (!earlier || !later || later->depth > earlier->depth) continue;
            later->depth = earlier->depth + 1;
            deepened = true;
        }
    }
    qsort(nodes, count, sizeof *nodes, by_depth);
}

/* A graph's nodes, each after all that it depends on. NULL if they cannot be read. */
static Node *sorted_nodes(void *graph, size_t *count) {
    size_t edges = 0;
    if (cuGraphGetNodes(graph, NULL, count) || cuGraphGetEdges_v2(graph, NULL, NULL, NULL, &edges)) return NULL;
    void **handles = allocate(*count + 3 * edges, sizeof(void *));
    if (!handles) return NULL;
    void **from = handles + *count, **to = from + edges;
    uint64_t *edge_data = (uint64_t *)(to + edges);
    bool listed = !(*count && cuGraphGetNodes(graph, handles, count)) &&
                  !(edges && cuGraphGetEdges_v2(graph, from, to, edge_data, &edges));
    Node *nodes = listed ? allocate(*count, sizeof *nodes) : NULL;
    if (nodes) {
        for (size_t i = 0; i < *count; i++) nodes[i] = (Node){handles[i], i, 0};
        sort_by_dependence(nodes, *count, from, to, edges);
    }
    free(handles);
    return nodes;
}

static void add_opaque(Graph *into, void *place) {
    append_duplicate(&into->operations, &(Operation){.type = NODE_OPAQUE, .place = place});
}

static void add_nodes(Graph *into, void *graph, void *place);

/* Returns the operation if the node is a kernel. A node of an unknown type, such as a conditional or a batch of
 * copies, may produce what later kernels read, and so is marked. */
static Operation *add_node(Graph *into, int type, const void *parameters, void *place) {
    Operation *kernel = NULL;
    switch (type) {
        case NODE_KERNEL:
            kernel = append_kernel(&into->operations, place, parameters);
            if (!kernel) add_opaque(into, place);
            break;
        case NODE_MEMSET:
            append_memset(&into->operations, place, parameters);
            break;
        case NODE_MEMCPY:
            append_copy(&into->operations, place, parameters);
            break;
        case NODE_GRAPH:
            add_nodes(into, *(void *const *)parameters, place);
            break;
        case NODE_MEMORY_ALLOCATION:
            into->allocates = true;
            break;
        case NODE_HOST:
        case NODE_EMPTY:
        case NODE_EVENT_WAIT:
        case NODE_EVENT_RECORD:
        case NODE_MEMORY_FREE:
            break;
        default:
            add_opaque(into, place);
    }
    return kernel;
}

static int read_node(void *node, AnyNode *read) {
    int status = cuGraphNodeGetType(node, &read->type);
    if (status) return status;
    if (read->type == NODE_KERNEL) return cuGraphKernelNodeGetParams_v2(node, &read->kernel);
    if (read->type == NODE_MEMSET) return cuGraphMemsetNodeGetParams(node, &read->set);
    if (read->type == NODE_MEMCPY) return cuGraphMemcpyNodeGetParams(node, &read->copy.parameters);
    if (read->type == NODE_GRAPH) return cuGraphChildGraphNodeGetGraph(node, &read->graph);
    return 0;
}

const void *node_parameters(const AnyNode *node) {
    return node->type == NODE_MEMCPY ? (const void *)&node->copy.parameters : &node->kernel;
}

/* A child graph's operations all have the `place` of the node that holds it. */
static void add_nodes(Graph *into, void *graph, void *place) {
    size_t count;
    Node *nodes = sorted_nodes(graph, &count);
    if (!nodes) add_opaque(into, place);
    for (size_t i = 0; nodes && i < count; i++) {
        void *node = nodes[i].handle;
        AnyNode read;
        memset(&read, 0, sizeof read);
        if (read_node(node, &read)) read.type = NODE_OPAQUE;
        Operation *kernel = add_node(into, read.type, node_parameters(&read), place ? place : node);
        for (int k = 0; kernel && k < MOST_ATTRIBUTES; k++) {
            Attribute attribute = {.id = KEPT_ATTRIBUTES[k]};
            if (!cuGraphKernelNodeGetAttribute(node, attribute.id, attribute.value)) keep_attribute(kernel, &attribute);
        }
    }
    free(nodes);
}

static Graph *find_graph(void *executable) { return map_get(&graphs, (uintptr_t)executable); }

static void free_graph(Graph *graph) {
    if (graph) free_operations(&graph->operations);
    free(graph);
}

void graph_set(void *executable, void *graph) {
    Graph *made = allocate(1, sizeof *made), *old = find_graph(executable);
    if (!made) return;
    add_nodes(made, graph, NULL);
    /* After an update from another graph, the program still names nodes by the first one's handles. */
    for (size_t i = 0; old && old->operations.count == made->operations.count && i < old->operations.count; i++) {
        made->operations.items[i].place = old->operations.items[i].place;
        made->operations.items[i].disabled = old->operations.items[i].disabled;
    }
    free_graph(map_set(&graphs, (uintptr_t)executable, made) ? old : made);
}

void graph_set_node(void *executable, void *node, int type, const void *parameters) {
    Graph *graph = find_graph(executable), update = {0};
    if (!graph) return;
    add_node(&update, type, parameters, node);
    size_t next = 0;
    for (size_t i = 0; i < graph->operations.count && next < update.operations.count; i++) {
        Operation old = graph->operations.items[i];
        if (old.place != node) continue;
        Operation *new = &update.operations.items[next++];
        new->disabled = old.disabled;
        bool keeps_attributes = type == NODE_KERNEL && old.type == NODE_KERNEL && new->type == NODE_KERNEL;
        for (unsigned k = 0; keeps_attributes && k < old.attribute_count; k++) keep_attribute(new, &old.attributes[k]);
        graph->operations.items[i] = *new;
        *new = old; /* to be freed with the update */
    }
    free_operations(&update.operations);
}

void graph_enable_node(void *executable, void *node, bool enabled) {
    Graph *graph = find_graph(executable);
    for (size_t i = 0; graph && i < graph->operations.count; i++)
        if (graph->operations.items[i].place == node) graph->operations.items[i].disabled = !enabled;
}

void graph_forget(void *executable) {
    free_graph(find_graph(executable));
    map_remove(&graphs, (uintptr_t)executable);
}

/* Memory that a graph allocates exists only while it runs, so its kernels cannot be issued outside it. */
const Operations *graph_operations(void *executable) {
    Graph *graph = find_graph(executable);
    return graph && !graph->allocates ? &graph->operations : NULL;
}
