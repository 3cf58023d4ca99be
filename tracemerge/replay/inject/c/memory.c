/* Save and restore the GPU's memory.
 *
 * CUPTI's checkpoints are not used. They also restore pinned host memory, and so undo whatever the program's other
 * threads, such as a data loader's, write there in the meantime.
 */
#include "replay.h"

enum { SPARE_BYTES = 64 << 20, ALIGNMENT = 512 };

static Ranges allocated;

void add_range(Ranges *list, uint64_t address, uint64_t bytes) {
    if (list->count == list->room)
        list->items = realloc(list->items, (list->room = 2 * list->room + 64) * sizeof(Range));
    if (bytes) list->items[list->count++] = (Range){address, bytes};
}

/* With no size, the allocation that begins there. Mapped memory can also be unmapped in part. */
void memory_forget(uint64_t address, uint64_t bytes) {
    for (size_t i = allocated.count; i--;) {
        Range old = allocated.items[i];
        uint64_t end = bytes ? address + bytes : old.address + old.bytes, old_end = old.address + old.bytes;
        if (bytes ? end <= old.address || address >= old_end : address != old.address) continue;
        allocated.items[i] = allocated.items[--allocated.count];
        if (old.address < address) add_range(&allocated, old.address, address - old.address);
        if (end < old_end) add_range(&allocated, end, old_end - end);
    }
}

void memory_track(uint64_t address, uint64_t bytes) {
    memory_forget(address, bytes), add_range(&allocated, address, bytes);
}

bool is_on_device(uint64_t address, int device) {
    int type, owner;
    return could_be_address(address) && !cuPointerGetAttribute(&type, POINTER_MEMORY_TYPE, address) &&
           type != MEMORY_HOST && !cuPointerGetAttribute(&owner, POINTER_DEVICE, address) && owner == device;
}

static bool holds(const Ranges *list, uint64_t address) {
    for (size_t i = 0; i < list->count; i++)
        if (address - list->items[i].address < list->items[i].bytes) return true;
    return false;
}

/* Memory that no call of the program allocated, such as another module's variable, may still be an argument. */
static void add_pointed_to(Ranges *list, uint64_t address, int device) {
    uint64_t start;
    size_t bytes;
    if (could_be_address(address) && !holds(list, address) && is_on_device(address, device) &&
        !cuMemGetAddressRange_v2(&start, &bytes, address))
        add_range(list, start, bytes);
}

static uint64_t padded(uint64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static int copy(const Backup *backup, void *stream, bool back) {
    int status = 0;
    uint64_t at = backup->address;
    const Range *end = backup->ranges.items + backup->ranges.count;
    for (const Range *range = backup->ranges.items; range < end && !status; range++) {
        status = cuMemcpyDtoDAsync_v2(back ? range->address : at, back ? at : range->address, range->bytes, stream);
        at += padded(range->bytes);
    }
    return status ? status : cuCtxSynchronize();
}

static void release(Backup *backup) {
    if (backup->address) cuMemFree_v2(backup->address);
    free(backup->ranges.items);
}

/* Copy all that these operations could change. If that fails, the supervisor has been told why. */
bool memory_save(Backup *backup, const Operation *operations, size_t count, int device, void *stream) {
    Ranges *ranges = &backup->ranges;
    for (size_t i = 0; i < allocated.count; i++)
        if (is_on_device(allocated.items[i].address, device))
            add_range(ranges, allocated.items[i].address, allocated.items[i].bytes);
    add_variables(ranges, operations, count);
    for (const Operation *operation = operations; operation < operations + count; operation++) {
        if (operation->type == NODE_MEMSET) add_pointed_to(ranges, operation->memset.address, device);
        if (operation->type == NODE_MEMCPY) add_pointed_to(ranges, operation->memcpy.to.address, device);
        for (size_t at = 0; operation->type == NODE_KERNEL && at < operation->function->bytes; at += sizeof(uint64_t))
            add_pointed_to(ranges, *(uint64_t *)(operation->arguments + at), device);
    }
    size_t bytes = ALIGNMENT, free_bytes = 0, all_bytes;
    for (size_t i = 0; i < ranges->count; i++) bytes += padded(ranges->items[i].bytes);
    int status = cuMemGetInfo_v2(&free_bytes, &all_bytes);
    if (!status && (bytes + SPARE_BYTES > free_bytes || cuMemAlloc_v2(&backup->address, bytes)))
        return report("unable\tmemory\t%zu %zu", bytes, free_bytes), release(backup), false;
    if (status || (status = copy(backup, stream, false)))
        return report("unable\tsave\t%s", driver_error(status)), release(backup), false;
    return true;
}

int memory_restore(Backup *backup, void *stream) {
    int status = copy(backup, stream, true);
    return release(backup), status;
}
