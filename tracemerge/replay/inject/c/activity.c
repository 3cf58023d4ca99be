/* Pass CUPTI's records of what ran on the GPU to the supervisor. */
#include "replay.h"

#include <search.h>
#include <stdio.h>

/* Small, because CUPTI hands over a buffer that is in use only when it is full. */
enum { BUFFER_BYTES = 1 << 16, MOST_DEVICES = 64 };
static const int KINDS[] = {ACTIVITY_KERNEL, ACTIVITY_MEMCPY, ACTIVITY_MEMSET};

typedef struct { uint64_t start_ns, end_ns, key; uint32_t device, correlation; } Work;

static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
static void *named_keys;
static char uuids[MOST_DEVICES][33];
static bool used[MOST_DEVICES];

static uint64_t hashed(uint64_t hash, const void *data, size_t bytes) { /* FNV-1a */
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    return hash;
}

/* Equal for launches of one kernel in one shape, in every run. Never 0. */
uint64_t key_of(const char *name, const unsigned grid[3], const unsigned block[3]) {
    uint64_t hash = hashed(0xcbf29ce484222325, name, strlen(name));
    return hashed(hashed(hash, grid, 3 * sizeof *grid), block, 3 * sizeof *block) >> 1 | 1;
}

static int by_value(const void *one, const void *other) { return (one > other) - (one < other); }

static uint64_t named_key(const KernelRecord *kernel) {
    const char *name = kernel->name ? kernel->name : "";
    const uint32_t *grid = kernel->grid, *block = kernel->block;
    uint64_t key = key_of(name, grid, block);
    if (!tfind((void *)key, &named_keys, by_value)) {
        tsearch((void *)key, &named_keys, by_value);
        report("kernel\t%lu\t%u %u %u %u %u %u\t%s", key,
               grid[0], grid[1], grid[2], block[0], block[1], block[2], name);
    }
    return key;
}

static void give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES), *bytes = *buffer ? BUFFER_BYTES : 0, *most_records = 0;
}

static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t bytes, size_t filled) {
    static Work work[BUFFER_BYTES / sizeof(TransferRecord)];
    size_t count = 0;
    pthread_mutex_lock(&naming);
    for (void *record = NULL;
         count < sizeof work / sizeof *work && !cuptiActivityGetNextRecord(buffer, filled, &record);) {
        const KernelRecord *kernel = record;
        const TransferRecord *transfer = record;
        if (kernel->kind == ACTIVITY_KERNEL)
            work[count] =
                (Work){kernel->start_ns, kernel->end_ns, named_key(kernel), kernel->device, kernel->correlation};
        else if (kernel->kind == ACTIVITY_MEMCPY || kernel->kind == ACTIVITY_MEMSET)
            work[count] = (Work){transfer->start_ns, transfer->end_ns, 0, transfer->device, transfer->correlation};
        else
            continue;
        used[work[count++].device % MOST_DEVICES] = true;
    }
    send_work(work, count * sizeof *work);
    pthread_mutex_unlock(&naming);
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
    cuptiActivityFlushAll(forced);
    unsigned char uuid[16];
    for (int device = 0; device < MOST_DEVICES; device++) {
        if (!used[device] || *uuids[device] || cuDeviceGetUuid_v2(uuid, device)) continue;
        for (int i = 0; i < 16; i++) sprintf(uuids[device] + 2 * i, "%02x", uuid[i]);
        report("device\t%d\t%s", device, uuids[device]);
    }
}
