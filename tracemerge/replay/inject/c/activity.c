/* Pass CUPTI's records of what ran on the GPU to the supervisor. */
#include "replay.h"

#include <stdio.h>

/* Buffers are small, because CUPTI hands over one that is in use only when it is full. */
enum { BUFFER_BYTES = 1 << 16, MOST_DEVICES = 64 };
static const int KINDS[] = {ACTIVITY_KERNEL, ACTIVITY_MEMCPY, ACTIVITY_MEMSET};

typedef struct {
    uint64_t start_ns, end_ns, key;
    uint32_t device, correlation, stream, is_kernel;
} Work;

static pthread_mutex_t taking = PTHREAD_MUTEX_INITIALIZER;
static Map described; /* the keys that the supervisor knows */
static atomic_bool used[MOST_DEVICES];

static uint64_t as_key(uint64_t hash) { return hash >> 1 | 1; }

uint64_t kernel_key(const char *name, const unsigned grid[3], const unsigned block[3]) {
    uint64_t hash = hash_bytes(FIRST_HASH, name, strlen(name));
    return as_key(hash_bytes(hash_bytes(hash, grid, 3 * sizeof *grid), block, 3 * sizeof *block));
}

uint64_t transfer_key(uint32_t direction, uint64_t bytes) {
    return as_key(hash_bytes(hash_bytes(FIRST_HASH, &direction, sizeof direction), &bytes, sizeof bytes));
}

static bool is_new(uint64_t key) {
    if (map_get(&described, key)) return false;
    map_set(&described, key, &described);
    return true;
}

static Work kernel_work(const KernelRecord *kernel) {
    const char *name = kernel->name ? kernel->name : "";
    const uint32_t *grid = kernel->grid, *block = kernel->block;
    uint64_t key = kernel_key(name, grid, block);
    if (is_new(key))
        report("kernel\t%lu\t%u %u %u %u %u %u %u %u %u\t%s", key, grid[0], grid[1], grid[2], block[0], block[1],
               block[2], kernel->registers, kernel->static_shared_bytes, kernel->dynamic_shared_bytes, name);
    return (Work){kernel->start_ns, kernel->end_ns, key, kernel->device, kernel->correlation, kernel->stream, true};
}

static Work transfer_work(const TransferRecord *transfer) {
    uint32_t direction = transfer->kind == ACTIVITY_MEMSET ? DIRECTION_MEMSET : transfer->direction;
    uint64_t key = transfer_key(direction, transfer->bytes);
    if (is_new(key)) report("transfer\t%lu\t%u\t%lu", key, direction, transfer->bytes);
    return (Work){transfer->start_ns,    transfer->end_ns, key,  transfer->device,
                  transfer->correlation, transfer->stream, false};
}

static void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = allocate(BUFFER_BYTES, 1);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t filled) {
    static Work work[BUFFER_BYTES / sizeof(TransferRecord)];
    size_t count = 0;
    void *record = NULL;
    pthread_mutex_lock(&taking);
    while (count < sizeof work / sizeof *work && !cuptiActivityGetNextRecord(buffer, filled, &record)) {
        uint32_t kind = *(const uint32_t *)record;
        if (kind != ACTIVITY_KERNEL && kind != ACTIVITY_MEMCPY && kind != ACTIVITY_MEMSET) continue;
        work[count] = kind == ACTIVITY_KERNEL ? kernel_work(record) : transfer_work(record);
        used[work[count++].device % MOST_DEVICES] = true;
    }
    if (!memory_ran_out) send_work(work, count * sizeof *work); /* else a key may have gone undescribed */
    pthread_mutex_unlock(&taking);
    free(buffer);
}

int activity_start(void) {
    int status = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    for (size_t i = 0; !status && i < sizeof KINDS / sizeof *KINDS; i++) status = cuptiActivityEnable(KINDS[i]);
    return status;
}

void activity_stop(void) {
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++) cuptiActivityDisable(KINDS[i]);
}

/* Also names the devices that have been used, since the driver must not be called while a buffer is taken. */
void activity_flush(bool forced) {
    static bool named[MOST_DEVICES];
    cuptiActivityFlushAll(forced);
    for (int device = 0; device < MOST_DEVICES; device++) {
        unsigned char uuid[16];
        char digits[2 * sizeof uuid + 1];
        if (!used[device] || named[device] || cuDeviceGetUuid_v2(uuid, device)) continue;
        for (size_t i = 0; i < sizeof uuid; i++) sprintf(digits + 2 * i, "%02x", uuid[i]);
        report("device\t%d\t%s", device, digits);
        named[device] = true;
    }
}
