/* Unit tests of the injected library's containers and of its erasure code. usage: units TEST */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "parity.h"

static int failed_allocations;
void out_of_memory(void) { failed_allocations++; }

static void lists(void) {
    Numbers numbers = {0};
    for (uint64_t i = 0; i < 1000; i++) assert(PUSH(&numbers, i));
    assert(!RESERVE(&numbers, SIZE_MAX / 4) && failed_allocations == 1);
    assert(numbers.count == 1000 && numbers.items[0] == 0 && numbers.items[999] == 999);
    free(numbers.items);
}

static void maps(void) {
    Map map = {0};
    char values[100];
    for (uint64_t i = 0; i < 100; i++) assert(map_set(&map, i << 57, values + i));
    assert(map_set(&map, 0, values + 7) && map_get(&map, 0) == values + 7);
    map_remove(&map, 3ull << 57);
    map_remove(&map, 12345);
    for (uint64_t i = 1; i < 100; i++) assert(map_get(&map, i << 57) == (i == 3 ? NULL : values + i));
    map_clear(&map);
    assert(!map_get(&map, 0));
}

/* Against a flag for each address, through random additions and removals. */
static void ranges(void) {
    enum { ADDRESSES = 200 };
    Ranges list = {0};
    bool held[ADDRESSES] = {0};
    for (int round = 0; round < 5000; round++) {
        Range range = {rand() % (ADDRESSES - 40), rand() % 40};
        bool adding = rand() % 2;
        assert(adding ? ranges_add(&list, range) : ranges_remove(&list, range));
        memset(held + range.address, adding, range.bytes);
        uint64_t expected = 0, listed = 0;
        for (uint64_t address = 0; address < ADDRESSES; address++) {
            assert(held[address] == (ranges_find(&list, address) != NULL));
            expected += held[address];
        }
        for (size_t i = 0; i < list.count; i++) listed += list.items[i].bytes;
        assert(listed == expected); /* so none overlap */
    }
    free(list.items);
}

/* Here a chunk holds one word, which lies in `memory` at its address over CHUNK_BYTES. */
static void run_jobs(uint64_t *memory, const uint64_t *jobs, size_t count, size_t width) {
    for (const uint64_t *job = jobs; job < jobs + count * width; job += width) {
        uint64_t sum = 0;
        for (size_t i = 1; i < width; i++) sum ^= job[i] ? memory[job[i] / CHUNK_BYTES] : 0;
        memory[job[0] / CHUNK_BYTES] = sum;
    }
}

/* Changes a run of neighbouring chunks, as a kernel does, and tells whether they were all rebuilt. */
static bool recovers(size_t count, size_t slots, size_t changes) {
    uint64_t *memory = allocate(1 + count + slots, sizeof *memory), *chunks = allocate(count, sizeof *chunks);
    uint64_t *jobs = allocate(parity_job_room(count, slots), sizeof *jobs);
    for (size_t i = 1; i <= count; i++) {
        memory[i] = hash_bytes(FIRST_HASH, &i, sizeof i);
        chunks[i - 1] = i * CHUNK_BYTES;
    }
    uint64_t *original = duplicate(memory, (1 + count) * sizeof *memory);
    Parity parity;
    shuffle(chunks, count);
    assert(slots >= parity_least_slots(count) &&
           parity_begin(&parity, chunks, count, (1 + count) * CHUNK_BYTES, slots));
    run_jobs(memory, jobs, parity_encode(&parity, jobs), parity.width);

    Numbers changed = {0};
    for (uint64_t i = 0; i < count; i++) {
        if (chunks[i] / CHUNK_BYTES > changes) continue;
        memory[chunks[i] / CHUNK_BYTES]++;
        assert(PUSH(&changed, i));
    }
    for (size_t planned; (planned = parity_repair(&parity, &changed, jobs));)
        run_jobs(memory, jobs, planned, parity.width);
    bool is_whole = !memcmp(memory, original, (1 + count) * sizeof *memory);
    assert(is_whole == !changed.count); /* it never takes a chunk for rebuilt that is not */
    parity_end(&parity);
    void *used[] = {memory, chunks, jobs, original, changed.items};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i]);
    return is_whole;
}

/* A trial is made with changes of up to 0.4 of the slots. 1,200,000 chunks are 79 GB, and 60,000 slots 4 GB. */
static void parity(void) {
    for (int round = 0; round < 200; round++) assert(recovers(10007, 900, 360));
    assert(recovers(1200000, 60000, 45000));
    assert(recovers(1, 3, 1));
    assert(!recovers(10007, 900, 900));
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } tests[] = {{"lists", lists}, {"maps", maps}, {"ranges", ranges}, {"parity", parity}};
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        if (strcmp(argv[1], tests[i].name)) continue;
        tests[i].run();
        return 0;
    }
    return 2;
}
