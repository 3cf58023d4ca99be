/* Copies of launches, memsets and memcpys that can be issued again. */
#include "replay.h"

#include <regex.h>
#include <search.h>

enum { MOST_ARGUMENTS = 8192 };

/* The others tie a launch to events, or let it overlap its predecessor, which in a burst is itself. */
const int KEPT_ATTRIBUTES[] = {
    ATTRIBUTE_ACCESS_WINDOW, ATTRIBUTE_COOPERATIVE, ATTRIBUTE_CLUSTER, ATTRIBUTE_CLUSTER_POLICY, ATTRIBUTE_CARVEOUT};

typedef struct { void *handle; Function function; } Known;
static void *known_functions;

static int by_handle(const void *one, const void *other) {
    const void *a = ((const Known *)one)->handle, *b = ((const Known *)other)->handle;
    return (a > b) - (a < b);
}

static bool is_forbidden(const char *name) {
    static regex_t pattern;
    static int state; /* 1 once compiled */
    if (!state) state = regcomp(&pattern, setting("NEVER"), REG_EXTENDED | REG_ICASE | REG_NOSUB) ? -1 : 1;
    return state < 0 || !regexec(&pattern, name, 0, NULL, 0);
}

/* A launch takes a CUfunction or a CUkernel, and each has its own calls. */
static const Function *function_of(void *handle) {
    Known **found = tfind(&(Known){.handle = handle}, &known_functions, by_handle);
    if (found) return &(*found)->function;
    const char *name = NULL;
    bool is_kernel = !cuKernelGetName(&name, handle);
    if ((!is_kernel && cuFuncGetName(&name, handle)) || !name) return NULL;
    static size_t offsets[MOST_ARGUMENTS], sizes[MOST_ARGUMENTS];
    size_t count = 0, bytes = 0;
    for (; count < MOST_ARGUMENTS; count++) {
        if ((is_kernel ? cuKernelGetParamInfo : cuFuncGetParamInfo)(handle, count, offsets + count, sizes + count))
            break;
        bytes = offsets[count] + sizes[count];
    }
    Known *known = malloc(sizeof *known + 2 * count * sizeof(size_t));
    size_t *layout = (size_t *)(known + 1);
    memcpy(layout, offsets, count * sizeof *layout), memcpy(layout + count, sizes, count * sizeof *layout);
    *known = (Known){handle, {strdup(name), is_kernel, is_forbidden(name), count, bytes, layout, layout + count}};
    tsearch(known, &known_functions, by_handle);
    return &known->function;
}

static void leave_allocated(void *known) {}

/* An unloaded module's handles may be used again. Graphs may still point to the descriptions, so those stay. */
void functions_forget(void) { tdestroy(known_functions, leave_allocated), known_functions = NULL; }

Operation *append(Operations *list, int type, void *place) {
    if (list->count == list->room)
        list->items = realloc(list->items, (list->room = 2 * list->room + 8) * sizeof(Operation));
    list->items[list->count] = (Operation){.type = type, .place = place};
    return &list->items[list->count++];
}

Operation *append_kernel(Operations *list, void *place, const KernelNode *launch) {
    void *handle = launch->function ? launch->function : launch->kernel;
    const Function *function = handle ? function_of(handle) : NULL;
    if (!function) return NULL;
    Operation *kernel = append(list, NODE_KERNEL, place);
    kernel->key = key_of(function->name, launch->shape.grid, launch->shape.block);
    kernel->handle = handle, kernel->function = function, kernel->shape = launch->shape, kernel->attribute_count = 0;
    kernel->arguments = calloc(function->bytes + sizeof(uint64_t), 1);
    for (size_t i = 0; launch->arguments && i < function->count; i++)
        memcpy(kernel->arguments + function->offsets[i], launch->arguments[i], function->sizes[i]);
    const void *packed = NULL;
    size_t bytes = 0;
    for (void **extra = launch->arguments ? NULL : launch->extra; extra && *extra; extra += 2) {
        if (*extra == (void *)EXTRA_BUFFER) packed = extra[1];
        if (*extra == (void *)EXTRA_SIZE) bytes = *(size_t *)extra[1];
    }
    if (packed) memcpy(kernel->arguments, packed, bytes < function->bytes ? bytes : function->bytes);
    return kernel;
}

void keep_attribute(Operation *kernel, const Attribute *attribute) {
    bool is_set = attribute->id == ATTRIBUTE_ACCESS_WINDOW ? attribute->value[1] : (int)attribute->value[0] > 0;
    for (int i = 0; i < MOST_ATTRIBUTES && is_set && kernel->attribute_count < MOST_ATTRIBUTES; i++)
        if (attribute->id == KEPT_ATTRIBUTES[i]) kernel->attributes[kernel->attribute_count++] = *attribute;
}

void remove_operations(Operations *list, size_t first, size_t count) {
    if (!count) return;
    for (size_t i = first; i < first + count; i++)
        if (list->items[i].type == NODE_KERNEL) free(list->items[i].arguments);
    list->count -= count;
    memmove(list->items + first, list->items + first + count, (list->count - first) * sizeof(Operation));
}

static bool lies_elsewhere(uint64_t address, int device, bool host_allowed) {
    int type, owner;
    if (!could_be_address(address) || cuPointerGetAttribute(&type, POINTER_MEMORY_TYPE, address)) return false;
    if (type == MEMORY_HOST) return !host_allowed;
    return !cuPointerGetAttribute(&owner, POINTER_DEVICE, address) && owner != device;
}

/* Whether it may exchange data with a peer or the host: by its name, or by any argument that points there.
 * The heap of malloc() counts too, since it cannot be restored. */
bool waits_for_others(const Operation *operation, int device, bool host_allowed) {
    if (operation->type == NODE_MEMSET) return lies_elsewhere(operation->memset.address, device, false);
    if (operation->type == NODE_MEMCPY) {
        return operation->memcpy.to.type == MEMORY_HOST || !is_on_device(operation->memcpy.to.address, device);
    }
    for (size_t at = 0; at < operation->function->bytes; at += sizeof(uint64_t))
        if (lies_elsewhere(*(uint64_t *)(operation->arguments + at), device, host_allowed)) return true;
    return operation->function->forbidden || (restoring && uses_heap(operation->function->name));
}

int issue(const Operation *operation, void *stream) {
    if (operation->type == NODE_MEMCPY) return cuMemcpy3DAsync_v2(&operation->memcpy, stream);
    if (operation->type == NODE_MEMSET) {
        Memset set = operation->memset;
        size_t pitch = set.height > 1 ? set.pitch : set.width * set.element_bytes;
        if (set.element_bytes == 1)
            return cuMemsetD2D8Async(set.address, pitch, set.value, set.width, set.height, stream);
        if (set.element_bytes == 2)
            return cuMemsetD2D16Async(set.address, pitch, set.value, set.width, set.height, stream);
        return cuMemsetD2D32Async(set.address, pitch, set.value, set.width, set.height, stream);
    }
    void *arguments[operation->function->count + 1];
    for (size_t i = 0; i < operation->function->count; i++)
        arguments[i] = operation->arguments + operation->function->offsets[i];
    LaunchConfig config = {operation->shape, stream, (Attribute *)operation->attributes, operation->attribute_count};
    return cuLaunchKernelEx(&config, operation->handle, arguments, NULL);
}
