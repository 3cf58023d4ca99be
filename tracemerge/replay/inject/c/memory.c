/* Which of the GPU's memory is the program's, and so has to be put back after a trial. */
#include "replay.h"

static Ranges allocated;

void memory_track(Range range) { ranges_add(&allocated, range); }

void memory_unmap(Range range) { ranges_remove(&allocated, range); }

void memory_free(uint64_t address) {
    const Range *found = ranges_find(&allocated, address);
    if (found && found->address == address) ranges_remove(&allocated, *found);
}

int memory_type(uint64_t address) {
    int type = 0;
    if (!could_be_address(address) || cuPointerGetAttribute(&type, POINTER_MEMORY_TYPE, address) || !type) return 0;
    return type == MEMORY_HOST ? MEMORY_HOST : MEMORY_DEVICE;
}

bool is_on_device(uint64_t address, int device) {
    int owner;
    return memory_type(address) == MEMORY_DEVICE && !cuPointerGetAttribute(&owner, POINTER_DEVICE, address) &&
           owner == device;
}

bool add_allocations(Ranges *ranges, int device) {
    for (size_t i = 0; i < allocated.count; i++)
        if (is_on_device(allocated.items[i].address, device) && !PUSH(ranges, allocated.items[i])) return false;
    return true;
}

/* A stale pointer among a kernel's arguments may point to where the backup now lies, which is not the program's. */
bool find_allocation(uint64_t address, int device, Range *allocation) {
    return !backup_holds(address) && is_on_device(address, device) &&
           !cuMemGetAddressRange_v2(&allocation->address, &allocation->bytes, address);
}

static bool add_pointed_to(Ranges *ranges, uint64_t address, int device) {
    Range allocation;
    if (!could_be_address(address) || ranges_find(ranges, address) || !find_allocation(address, device, &allocation))
        return true;
    return ranges_add(ranges, allocation);
}

/* Memory that no call of the program allocated, such as another module's variable, may still be an argument. */
bool add_operands(Ranges *ranges, const Operations *operations, int device) {
    bool added = true;
    for (size_t i = 0; i < operations->count && added; i++) {
        const Operation *operation = &operations->items[i];
        if (operation->type == NODE_MEMSET) added = add_pointed_to(ranges, operation->set.address, device);
        if (operation->type == NODE_MEMCPY) added = add_pointed_to(ranges, operation->copy.to.address, device);
        for (size_t word = 0; word < argument_words(operation) && added; word++)
            added = add_pointed_to(ranges, operation->arguments[word], device);
    }
    return added;
}
