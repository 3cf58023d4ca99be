/* Save and restore the GPU's memory.
 *
 * Where a copy of all of it fits on the GPU, that is made. Otherwise each chunk gets a checksum, and the free memory
 * holds parity (parity.h). After the repeats, the checksums show which chunks have changed, the parity rebuilds them,
 * and the checksums confirm that. Nothing is assumed about where a kernel writes, only about how much: a survey of the
 * program's own launch measures that beforehand. Should the repeats still change too much, the restore fails and says
 * so.
 *
 * A copy on the host would take over a second for each trial, since a training step changes nearly all of the memory.
 * CUPTI's checkpoints also restore pinned host memory, and so undo what a data loader writes there in the meantime.
 */
#include "parity.h"
#include "replay.h"

enum { LEFT_FREE_BYTES = 64 << 20, GROWTH_BYTES = 32 << 20, ALIGNMENT = 512, CHUNK_ALIGNMENT = 16 };
/* Parity takes USUAL_PARITY_BYTES, or AMPLE times the expected change, if that much is free. With under ENOUGH times,
 * which is twice what peeling needs, there is no trial. */
static const uint64_t USUAL_PARITY_BYTES = 4ull << 30;
static const double AMPLE = 8, ENOUGH = 2.5;

/* There is one backup at a time. Its lists keep their memory, since they can have millions of entries. */
static Ranges copied; /* everything, or else only what fills no whole chunk */
static Numbers chunks, sums_before, sums_after, changed, jobs;
static Parity parity;
static struct {
    uint64_t copies, chunks, sums, jobs;
} on_gpu;

/* The one allocation that holds all of `on_gpu`. It is kept from trial to trial, because the driver clears freed memory
 * in the background. That takes 3 ms for each gigabyte, and draws 30 W that would be taken for the next burst's. */
static Range store;
static void *_Atomic store_context;
/* It is kept only while this much is free beside it, for what the driver allocates without being asked. */
static const uint64_t FREE_BESIDE_KEPT_BYTES = 4ull << 30;

static uint64_t round_up(uint64_t number, uint64_t unit) { return (number + unit - 1) / unit * unit; }

static uint64_t copy_bytes(const Ranges *ranges) {
    uint64_t bytes = ALIGNMENT;
    for (size_t i = 0; i < ranges->count; i++) bytes += round_up(ranges->items[i].bytes, ALIGNMENT);
    return bytes;
}

static uint64_t free_bytes(void) {
    size_t bytes, all_bytes;
    return cuMemGetInfo_v2(&bytes, &all_bytes) ? 0 : bytes;
}

static uint64_t spare_bytes(void) {
    uint64_t bytes = free_bytes() + store.bytes;
    return bytes > LEFT_FREE_BYTES ? bytes - LEFT_FREE_BYTES : 0;
}

void *backup_context(void) { return store_context; }

bool backup_holds(uint64_t address) { return address - store.address < store.bytes; }

void backup_free(bool can_wait) {
    if (store.bytes && can_wait) cuMemFree_v2(store.address);
    store = (Range){0};
    store_context = NULL;
}

bool copy_fits(const Ranges *ranges) { return copy_bytes(ranges) <= spare_bytes(); }

/* Sorts the ranges into `copied` and, if wanted, `chunks`. */
static bool divide(const Ranges *ranges, bool into_chunks) {
    copied.count = chunks.count = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        Range left = ranges->items[i];
        size_t whole = into_chunks && left.address % CHUNK_ALIGNMENT == 0 ? left.bytes / CHUNK_BYTES : 0;
        if (!RESERVE(&chunks, chunks.count + whole)) return false;
        for (; whole; whole--) {
            chunks.items[chunks.count++] = left.address;
            left = (Range){left.address + CHUNK_BYTES, left.bytes - CHUNK_BYTES};
        }
        if (left.bytes && !PUSH(&copied, left)) return false;
    }
    return RESERVE(&sums_before, chunks.count) && RESERVE(&sums_after, chunks.count) && RESERVE(&changed, chunks.count);
}

static int copy_ranges(const Tools *tools, bool back) {
    int status = 0;
    uint64_t copy = on_gpu.copies;
    for (size_t i = 0; i < copied.count && !status; i++) {
        Range range = copied.items[i];
        status =
            cuMemcpyDtoDAsync_v2(back ? range.address : copy, back ? copy : range.address, range.bytes, tools->stream);
        copy += round_up(range.bytes, ALIGNMENT);
    }
    return status;
}

static int start_checksums(const Tools *tools, const uint64_t *addresses, size_t count) {
    int status = cuMemcpyHtoDAsync_v2(on_gpu.chunks, addresses, count * sizeof *addresses, tools->stream);
    return status ? status : launch_checksums(tools, on_gpu.chunks, on_gpu.sums, count);
}

static int fetch_checksums(const Tools *tools, uint64_t *sums, size_t count) {
    int status = cuMemcpyDtoHAsync_v2(sums, on_gpu.sums, count * sizeof *sums, tools->stream);
    return status ? status : cuCtxSynchronize();
}

static int take_checksums(const Tools *tools, const uint64_t *addresses, uint64_t *sums, size_t count) {
    int status = start_checksums(tools, addresses, count);
    return status ? status : fetch_checksums(tools, sums, count);
}

static void find_changed(void) {
    changed.count = 0;
    for (size_t i = 0; i < chunks.count; i++)
        if (sums_before.items[i] != sums_after.items[i]) changed.items[changed.count++] = i;
}

static int run_jobs(const Tools *tools, size_t count) {
    int status = cuMemcpyHtoDAsync_v2(on_gpu.jobs, jobs.items, count * parity.width * sizeof(uint64_t), tools->stream);
    return status ? status : launch_combining(tools, on_gpu.jobs, count, parity.width);
}

static uint64_t list_bytes(size_t count) { return round_up(count * sizeof(uint64_t), ALIGNMENT); }

/* Allocates room for the copies, the lists and the slots. Returns the slots' address, or 0. */
static uint64_t allocate_on_gpu(const Tools *tools, size_t job_room, size_t slots) {
    uint64_t before_slots = copy_bytes(&copied) + 2 * list_bytes(chunks.count) + list_bytes(job_room);
    uint64_t bytes = before_slots + slots * CHUNK_BYTES;
    if (store.bytes < bytes) {
        backup_free(true);
        /* A little more, since the next trial may have other variables to save. */
        if (bytes + GROWTH_BYTES <= spare_bytes()) bytes += GROWTH_BYTES;
        if (cuMemAlloc_v2(&store.address, bytes)) return 0;
        store.bytes = bytes;
        store_context = tools->context;
    }
    on_gpu.copies = store.address;
    on_gpu.chunks = on_gpu.copies + copy_bytes(&copied);
    on_gpu.sums = on_gpu.chunks + list_bytes(chunks.count);
    on_gpu.jobs = on_gpu.sums + list_bytes(chunks.count);
    return on_gpu.copies + before_slots;
}

static void release(void) {
    if (free_bytes() < FREE_BESIDE_KEPT_BYTES) backup_free(true);
    parity_end(&parity);
}

static Saving report_no_room(void) {
    report("unable\tmemory\t");
    return NOT_SAVED;
}

static size_t affordable_slots(uint64_t expected_change_bytes) {
    /* The jobs name each chunk once for each table, and each slot, and a last row may be filled up with zeros. */
    uint64_t fixed = copy_bytes(&copied) + (2 + TABLES) * list_bytes(chunks.count) + ALIGNMENT, spare = spare_bytes();
    uint64_t bytes = spare > fixed ? spare - fixed : 0, wanted = AMPLE * expected_change_bytes;
    if (wanted < USUAL_PARITY_BYTES) wanted = USUAL_PARITY_BYTES;
    return (bytes < wanted ? bytes : wanted) / (CHUNK_BYTES + 2 * sizeof(uint64_t)) / TABLES * TABLES;
}

static int encode(const Tools *tools) {
    int status = start_checksums(tools, chunks.items, chunks.count);
    size_t count = parity_encode(&parity, jobs.items); /* while the GPU is at work */
    if (!status) status = run_jobs(tools, count);
    return status ? status : fetch_checksums(tools, sums_before.items, chunks.count);
}

/* All that the restore will need is allocated here, so that it cannot fail for lack of memory. */
static Saving save(const Tools *tools, const Ranges *ranges, uint64_t expected_change_bytes) {
    if (!divide(ranges, !copy_fits(ranges))) return NOT_SAVED;
    int status = 0;
    if (chunks.count) {
        size_t slots = affordable_slots(expected_change_bytes);
        if (slots < parity_least_slots(chunks.count)) return report_no_room();
        if (slots * CHUNK_BYTES < ENOUGH * expected_change_bytes) return TOO_LARGE;
        size_t job_room = parity_job_room(chunks.count, slots);
        uint64_t first_slot = allocate_on_gpu(tools, job_room, slots);
        if (!first_slot) return report_no_room();
        shuffle(chunks.items, chunks.count);
        if (!RESERVE(&jobs, job_room) || !parity_begin(&parity, chunks.items, chunks.count, first_slot, slots))
            return NOT_SAVED;
        status = encode(tools);
    } else if (!copy_fits(&copied) || !allocate_on_gpu(tools, 0, 0)) {
        return report_no_room();
    }
    if (!status) status = copy_ranges(tools, false);
    if (!status) status = cuCtxSynchronize();
    if (!status) return SAVED;
    report("unable\tsave\t%s", driver_error(status));
    return NOT_SAVED;
}

Saving backup_save(const Tools *tools, const Ranges *ranges, uint64_t expected_change_bytes) {
    Saving saving = save(tools, ranges, expected_change_bytes);
    if (saving != SAVED) release();
    return saving;
}

/* Checks that the chunks which had changed have their old checksums again. */
static const char *confirm_repair(const Tools *tools) {
    find_changed();
    for (size_t i = 0; i < changed.count; i++) jobs.items[i] = chunks.items[changed.items[i]];
    int status = take_checksums(tools, jobs.items, sums_after.items, changed.count);
    if (status) return driver_error(status);
    for (size_t i = 0; i < changed.count; i++)
        if (sums_after.items[i] != sums_before.items[changed.items[i]]) return "a rebuilt part has another checksum";
    return NULL;
}

static const char *repair(const Tools *tools) {
    int status = take_checksums(tools, chunks.items, sums_after.items, chunks.count);
    if (status) return driver_error(status);
    find_changed();
    if (!changed.count) return NULL;
    while (changed.count) {
        size_t count = parity_repair(&parity, &changed, jobs.items);
        if (!count) return OVERFLOWED;
        status = run_jobs(tools, count);
        if (!status) status = cuCtxSynchronize(); /* the next round writes over the list */
        if (status) return driver_error(status);
    }
    return confirm_repair(tools);
}

const char OVERFLOWED[] = "overflow";

const char *backup_restore(const Tools *tools) {
    int status = copy_ranges(tools, true);
    if (!status) status = cuCtxSynchronize();
    const char *problem = status ? driver_error(status) : NULL;
    if (!problem && chunks.count) problem = repair(tools);
    release();
    return problem;
}

/* Takes the checksums of all whole chunks, and gives a hash of where they lie. */
static bool survey(const Tools *tools, const Ranges *allocations, Numbers *sums, uint64_t *layout) {
    if (!divide(allocations, true)) return false;
    *layout = hash_bytes(FIRST_HASH, allocations->items, allocations->count * sizeof(Range));
    copied.count = 0;
    if (!allocate_on_gpu(tools, 0, 0)) {
        report_no_room();
        return false;
    }
    int status = chunks.count ? take_checksums(tools, chunks.items, sums->items, chunks.count) : 0;
    release();
    if (status) report("unable\tsave\t%s", driver_error(status));
    return !status;
}

static uint64_t surveyed_layout;

bool survey_begin(const Tools *tools, const Ranges *allocations) {
    return survey(tools, allocations, &sums_before, &surveyed_layout);
}

bool survey_end(const Tools *tools, const Ranges *allocations, uint64_t *changed_bytes) {
    uint64_t layout;
    if (!survey(tools, allocations, &sums_after, &layout) || layout != surveyed_layout) return false;
    find_changed();
    *changed_bytes = changed.count * CHUNK_BYTES;
    return true;
}
