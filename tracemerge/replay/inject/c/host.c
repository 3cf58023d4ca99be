/* Keep repeats away from ordinary host memory, which GPUs can reach on Grace systems and under Linux's HMM.
 *
 * That memory cannot be put back, since the program's other threads write to it too. A kernel with a parameter that
 * points there is not repeated. But structures that are passed by value often hold such pointers that the kernel never
 * follows, as in padding. In the repeats those point to a decoy instead: empty memory of the same size. If the decoy is
 * touched, the kernel does follow them, and the trial does not count. Either way the real memory is left alone.
 *
 * A program that is not position-independent has its heap below 4 GB, where a pointer cannot be told from a count, and
 * so must not be changed. There, replay watches whether the program's own launch changes the memory at that address.
 */
#include "replay.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

/* A decoy lies a multiple of this from its original. What looks like a pointer may be an integer in the low half and
 * padding in the high half, and the integer must stay. */
static const uint64_t DECOY_STEP = 1ull << 32;
enum { WATCHED_BYTES = 4096 };

static Ranges watched;
static uint64_t watched_hash;

bool host_memory_read(HostMemory *host, int device) {
    int reachable;
    if (cuDeviceGetAttribute(&reachable, DEVICE_PAGEABLE_ACCESS, device)) return false;
    if (!reachable) return true;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    Ranges *writable = &host->writable;
    uint64_t start, end;
    char rights[5];
    bool listed = true;
    while (listed && fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, rights) == 3) {
        if (rights[1] != 'w') continue;
        Range *last = writable->count ? &writable->items[writable->count - 1] : NULL;
        if (last && last->address + last->bytes == start) /* one array can span several mappings */
            last->bytes += end - start;
        else
            listed = PUSH(writable, (Range){start, end - start});
    }
    listed = listed && feof(maps);
    fclose(maps);
    return listed;
}

/* The ordinary host memory around an address, or NULL. */
static const Range *ordinary_memory_at(const HostMemory *host, uint64_t address) {
    const Range *range = could_be_address(address) ? ranges_find(&host->writable, address) : NULL;
    return range && !memory_type(address) ? range : NULL;
}

bool has_host_parameter(const HostMemory *host, const Operation *operation) {
    for (size_t i = 0; operation->type == NODE_KERNEL && i < operation->function->parameters.count; i++) {
        Parameter parameter = operation->function->parameters.items[i];
        if (parameter.bytes == sizeof(uint64_t) && parameter.offset % sizeof(uint64_t) == 0 &&
            ordinary_memory_at(host, operation->arguments[parameter.offset / sizeof(uint64_t)]))
            return true;
    }
    return false;
}

static const Decoy *decoy_for(HostMemory *host, Range original) {
    for (size_t i = 0; i < host->decoys.count; i++)
        if (host->decoys.items[i].original.address == original.address) return &host->decoys.items[i];
    size_t bytes = original.bytes + DECOY_STEP;
    void *reserved = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved == MAP_FAILED) return NULL;
    uint64_t address = (uintptr_t)reserved + (original.address - (uintptr_t)reserved) % DECOY_STEP;
    Decoy decoy = {original, {(uintptr_t)reserved, bytes}, address};
    if (!mprotect((void *)address, original.bytes, PROT_READ | PROT_WRITE) && PUSH(&host->decoys, decoy))
        return &host->decoys.items[host->decoys.count - 1];
    munmap(reserved, bytes);
    return NULL;
}

bool redirect_to_decoys(HostMemory *host, Operation *operation) {
    for (size_t i = 0; i < argument_words(operation); i++) {
        uint64_t *word = &operation->arguments[i];
        const Range *original = ordinary_memory_at(host, *word);
        if (!original) continue;
        const Decoy *decoy = decoy_for(host, *original);
        if (!decoy) return false;
        *word += decoy->address - original->address;
    }
    return true;
}

static bool has_pages(uint64_t address, uint64_t bytes) {
    unsigned char present[4096];
    size_t page_bytes = sysconf(_SC_PAGESIZE), batch_bytes = sizeof present * page_bytes;
    for (uint64_t done = 0; done < bytes; done += batch_bytes) {
        size_t now = bytes - done < batch_bytes ? bytes - done : batch_bytes;
        if (mincore((void *)(address + done), now, present)) return true;
        for (size_t page = 0; page < now / page_bytes; page++)
            if (present[page] & 1) return true;
    }
    return false;
}

bool decoys_were_used(const HostMemory *host) {
    for (size_t i = 0; i < host->decoys.count; i++)
        if (has_pages(host->decoys.items[i].address, host->decoys.items[i].original.bytes)) return true;
    return false;
}

/* Reads through the kernel, since the heap may shrink at any time. */
static uint64_t hash_watched(void) {
    static uint64_t unreadable; /* what cannot be read counts as changed */
    uint64_t hash = FIRST_HASH;
    for (size_t i = 0; i < watched.count; i++) {
        char content[WATCHED_BYTES];
        struct iovec into = {content, sizeof content},
                     from = {(void *)watched.items[i].address, watched.items[i].bytes};
        ssize_t bytes = process_vm_readv(getpid(), &into, 1, &from, 1, 0);
        hash = bytes > 0 ? hash_bytes(hash, content, bytes) : ++unreadable;
    }
    return hash;
}

bool watch_low_addresses(const HostMemory *host, const Operations *operations, bool *any) {
    watched.count = 0;
    for (const Operation *kernel = operations->items; kernel < operations->items + operations->count; kernel++) {
        for (size_t i = 0; i < argument_words(kernel); i++) {
            uint64_t word = kernel->arguments[i];
            const Range *range = could_be_address(word) ? NULL : ranges_find(&host->writable, word);
            if (!range) continue;
            uint64_t left = range->address + range->bytes - word;
            if (!ranges_add(&watched, (Range){word, left < WATCHED_BYTES ? left : WATCHED_BYTES})) return false;
        }
    }
    watched_hash = hash_watched();
    *any = watched.count > 0;
    return true;
}

bool watched_memory_changed(void) { return hash_watched() != watched_hash; }

void host_memory_release(HostMemory *host) {
    for (size_t i = 0; i < host->decoys.count; i++)
        munmap((void *)host->decoys.items[i].reserved.address, host->decoys.items[i].reserved.bytes);
    free(host->decoys.items);
    free(host->writable.items);
}
