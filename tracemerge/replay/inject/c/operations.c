/* Records of launches, memsets and copies, from which they can be issued again. */
#include "replay.h"

#include <regex.h>

/* The others tie a launch to events, or let it overlap its predecessor, which in a burst is itself. */
const int KEPT_ATTRIBUTES[] = {
    ATTRIBUTE_ACCESS_WINDOW,     ATTRIBUTE_COOPERATIVE, ATTRIBUTE_CLUSTER,          ATTRIBUTE_CLUSTER_POLICY,
    ATTRIBUTE_PREFERRED_CLUSTER, ATTRIBUTE_CARVEOUT,    ATTRIBUTE_PORTABLE_CLUSTER, ATTRIBUTE_SHARED_MEMORY_MODE,
};

static Map functions; /* by handle */

static bool is_forbidden(const char *name) {
    static regex_t pattern;
    static bool compiled;
    if (!compiled) compiled = !regcomp(&pattern, setting("NEVER"), REG_EXTENDED | REG_ICASE | REG_NOSUB);
    return !compiled || regexec(&pattern, name, 0, NULL, 0) != REG_NOMATCH;
}

static bool read_parameters(Function *function, void *handle) {
    int (*parameter_info)(void *, size_t, size_t *, size_t *) =
        function->is_kernel ? cuKernelGetParamInfo : cuFuncGetParamInfo;
    Parameter next;
    while (!parameter_info(handle, function->parameters.count, &next.offset, &next.bytes)) {
        if (!PUSH(&function->parameters, next)) return false;
        function->bytes = next.offset + next.bytes;
    }
    return true;
}

/* A launch takes a CUfunction or a CUkernel, and each has its own calls. */
static const Function *function_for(void *handle) {
    Function *function = map_get(&functions, (uintptr_t)handle);
    if (function) return function;
    const char *name = NULL;
    bool is_kernel = !cuKernelGetName(&name, handle);
    if ((!is_kernel && cuFuncGetName(&name, handle)) || !name) return NULL;
    function = allocate(1, sizeof *function + strlen(name) + 1);
    if (!function) return NULL;
    function->name = strcpy((char *)(function + 1), name);
    function->is_kernel = is_kernel;
    function->forbidden = is_forbidden(name);
    if (read_parameters(function, handle) && map_set(&functions, (uintptr_t)handle, function)) return function;
    free(function->parameters.items);
    free(function);
    return NULL;
}

/* An unloaded module's handles may be used again. Graphs may still point to the descriptions, so those stay. */
void functions_forget(void) { map_clear(&functions); }

size_t argument_words(const Operation *operation) {
    return operation->type == NODE_KERNEL ? (operation->function->bytes + sizeof(uint64_t) - 1) / sizeof(uint64_t) : 0;
}

size_t memset_bytes(const Memset *set) { return set->width * set->height * set->element_bytes; }

/* The list takes over a kernel's arguments. */
static Operation *append(Operations *list, Operation operation) {
    if (PUSH(list, operation)) return &list->items[list->count - 1];
    if (operation.type == NODE_KERNEL) free(operation.arguments);
    return NULL;
}

/* A launch gives its arguments one by one, or packed in a buffer that `extra` names. */
static void copy_arguments(char *into, const Function *function, const KernelNode *launch) {
    if (launch->arguments) {
        const Parameter *parameters = function->parameters.items;
        for (size_t i = 0; i < function->parameters.count; i++)
            memcpy(into + parameters[i].offset, launch->arguments[i], parameters[i].bytes);
        return;
    }
    const void *packed = NULL;
    size_t bytes = 0;
    for (void **extra = launch->extra; extra && *extra; extra += 2) {
        if (*extra == (void *)EXTRA_BUFFER) packed = extra[1];
        if (*extra == (void *)EXTRA_SIZE) bytes = *(size_t *)extra[1];
    }
    if (packed) memcpy(into, packed, bytes < function->bytes ? bytes : function->bytes);
}

Operation *append_kernel(Operations *list, void *place, const KernelNode *launch) {
    void *handle = launch->function ? launch->function : launch->kernel;
    const Function *function = handle ? function_for(handle) : NULL;
    if (!function) return NULL;
    Operation kernel = {
        .type = NODE_KERNEL,
        .place = place,
        .key = kernel_key(function->name, launch->shape.grid, launch->shape.block),
        .handle = handle,
        .context = launch->context,
        .function = function,
        .shape = launch->shape,
    };
    kernel.arguments = allocate(argument_words(&kernel), sizeof(uint64_t));
    if (!kernel.arguments) return NULL;
    copy_arguments((char *)kernel.arguments, function, launch);
    return append(list, kernel);
}

Operation *append_memset(Operations *list, void *place, const Memset *set) {
    uint64_t key = transfer_key(DIRECTION_MEMSET, memset_bytes(set));
    return append(list, (Operation){.type = NODE_MEMSET, .place = place, .key = key, .set = *set});
}

static uint64_t address_at(const CopyEnd *end) {
    return (end->type == MEMORY_HOST ? (uintptr_t)end->host : end->address) + end->offset[0];
}

/* Only a copy to the GPU, from the GPU or from pinned memory, can be ordered. */
Operation *append_copy(Operations *list, void *place, const Memcpy *copy) {
    int from = memory_type(address_at(&copy->from)), to = memory_type(address_at(&copy->to));
    uint32_t direction = from == MEMORY_HOST ? COPY_HOST_TO_DEVICE : COPY_DEVICE_TO_DEVICE;
    uint64_t bytes = copy->extent[0] * copy->extent[1] * copy->extent[2];
    uint64_t key = from && to == MEMORY_DEVICE ? transfer_key(direction, bytes) : 0;
    return append(list, (Operation){.type = NODE_MEMCPY, .place = place, .key = key, .copy = *copy});
}

Operation *append_duplicate(Operations *list, const Operation *operation) {
    Operation twin = *operation;
    if (twin.type == NODE_KERNEL) {
        twin.arguments = duplicate(operation->arguments, argument_words(operation) * sizeof(uint64_t));
        if (!twin.arguments) return NULL;
    }
    return append(list, twin);
}

/* A graph's node reports every attribute, so those that have their default are left out. */
void keep_attribute(Operation *kernel, const Attribute *attribute) {
    bool is_set = attribute->id == ATTRIBUTE_ACCESS_WINDOW ? attribute->value[1] != 0 : (int)attribute->value[0] > 0;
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

void free_operations(Operations *list) {
    remove_operations(list, 0, list->count);
    free(list->items);
    *list = (Operations){0};
}

/* Whether it may exchange data with a peer or the host, by its name or by an argument that points there. Such work
 * may wait for the other side, and what it writes there cannot be put back. Nor can the heap of malloc(). */
bool reaches_outside(const Operation *operation, int device, bool pinned_allowed) {
    if (operation->type == NODE_OPAQUE) return true;
    if (operation->type == NODE_MEMSET) return !is_on_device(operation->set.address, device);
    if (operation->type == NODE_MEMCPY) return !is_on_device(address_at(&operation->copy.to), device);
    for (size_t i = 0; i < argument_words(operation); i++) {
        int type = memory_type(operation->arguments[i]);
        if (type == MEMORY_HOST && !pinned_allowed) return true;
        if (type == MEMORY_DEVICE && !is_on_device(operation->arguments[i], device)) return true;
    }
    return operation->function->forbidden || (restoring && uses_heap(operation->function->name));
}

/* What has one row goes through the plain calls, as the program's own did. */
static int issue_memset(const Memset *set, void *stream) {
    uint64_t at = set->address;
    if (set->height == 1) {
        if (set->element_bytes == 1) return cuMemsetD8Async(at, set->value, set->width, stream);
        if (set->element_bytes == 2) return cuMemsetD16Async(at, set->value, set->width, stream);
        return cuMemsetD32Async(at, set->value, set->width, stream);
    }
    if (set->element_bytes == 1) return cuMemsetD2D8Async(at, set->pitch, set->value, set->width, set->height, stream);
    if (set->element_bytes == 2) return cuMemsetD2D16Async(at, set->pitch, set->value, set->width, set->height, stream);
    return cuMemsetD2D32Async(at, set->pitch, set->value, set->width, set->height, stream);
}

static bool is_linear(const CopyEnd *end) { return end->type == MEMORY_UNIFIED && !end->offset[1] && !end->offset[2]; }

static int issue_copy(const Memcpy *copy, void *stream) {
    if (copy->extent[1] == 1 && copy->extent[2] == 1 && is_linear(&copy->from) && is_linear(&copy->to))
        return cuMemcpyAsync(address_at(&copy->to), address_at(&copy->from), copy->extent[0], stream);
    return cuMemcpy3DAsync_v2(copy, stream);
}

int issue(const Operation *operation, void *stream) {
    if (operation->type == NODE_MEMCPY) return issue_copy(&operation->copy, stream);
    if (operation->type == NODE_MEMSET) return issue_memset(&operation->set, stream);
    const Function *function = operation->function;
    void *arguments[function->parameters.count + 1];
    for (size_t i = 0; i < function->parameters.count; i++)
        arguments[i] = (char *)operation->arguments + function->parameters.items[i].offset;
    LaunchConfig config = {operation->shape, stream, (Attribute *)operation->attributes, operation->attribute_count};
    return cuLaunchKernelEx(&config, operation->handle, arguments, NULL);
}
