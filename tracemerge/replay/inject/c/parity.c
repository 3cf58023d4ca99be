#include "parity.h"

#include <stdlib.h>
#include <string.h>

/* A number below `limit`, from SplitMix64. */
static size_t random_below(size_t limit) {
    static uint64_t state;
    state += 0x9e3779b97f4a7c15;
    uint64_t mixed = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed >> 32) * limit >> 32;
}

void shuffle(uint64_t *items, size_t count) {
    for (; count > 1; count--) {
        size_t other = random_below(count);
        uint64_t last = items[count - 1];
        items[count - 1] = items[other];
        items[other] = last;
    }
}

static size_t rows_for(size_t chunks, size_t columns) { return (chunks + columns - 1) / columns; }

size_t parity_least_slots(size_t chunks) {
    size_t columns = 1;
    while (columns * columns < chunks) columns++;
    return TABLES * columns;
}

size_t parity_job_room(size_t chunks, size_t slots) { return slots * (rows_for(chunks, slots / TABLES) + 1); }

bool parity_begin(Parity *parity, const uint64_t *chunks, size_t count, uint64_t address, size_t slots) {
    size_t columns = slots / TABLES, rows = rows_for(count, columns);
    *parity = (Parity){chunks, count, address, columns, rows, rows + 1, NULL, NULL};
    parity->shifts = allocate(TABLES * rows, sizeof *parity->shifts);
    parity->changed_in = allocate(slots, sizeof *parity->changed_in);
    if (!parity->shifts || !parity->changed_in) return false;
    /* The first two tables keep any two chunks apart. The third is random, so that no small pattern blocks all. */
    for (size_t row = 0; row < rows; row++) {
        parity->shifts[rows + row] = row % columns;
        parity->shifts[2 * rows + row] = random_below(columns);
    }
    return true;
}

void parity_end(Parity *parity) {
    free(parity->shifts);
    free(parity->changed_in);
    *parity = (Parity){0};
}

static size_t slot_of(const Parity *parity, size_t chunk, size_t table) {
    size_t row = chunk / parity->columns, shift = parity->shifts[table * parity->rows + row];
    return table * parity->columns + (chunk + parity->columns - shift) % parity->columns;
}

/* The job that fills a slot from its chunks. */
static void write_job(const Parity *parity, size_t slot, uint64_t *job) {
    const size_t *shifts = parity->shifts + slot / parity->columns * parity->rows;
    size_t own_column = slot % parity->columns;
    job[0] = parity->address + slot * CHUNK_BYTES;
    for (size_t row = 0; row < parity->rows; row++) {
        size_t column = own_column + shifts[row];
        if (column >= parity->columns) column -= parity->columns;
        size_t chunk = row * parity->columns + column;
        job[1 + row] = chunk < parity->count ? parity->chunks[chunk] : 0;
    }
}

size_t parity_encode(const Parity *parity, uint64_t *jobs) {
    size_t slots = TABLES * parity->columns;
    for (size_t slot = 0; slot < slots; slot++) write_job(parity, slot, jobs + slot * parity->width);
    return slots;
}

/* Plans to rebuild a chunk, if one of its slots holds no other changed chunk. */
static bool write_repair(const Parity *parity, size_t chunk, uint64_t *job) {
    for (size_t table = 0; table < TABLES; table++) {
        size_t slot = slot_of(parity, chunk, table);
        if (parity->changed_in[slot] != 1) continue;
        /* XOR undoes itself, so the chunk and the slot only change places. */
        write_job(parity, slot, job);
        job[1 + chunk / parity->columns] = job[0];
        job[0] = parity->chunks[chunk];
        return true;
    }
    return false;
}

size_t parity_repair(Parity *parity, Numbers *changed, uint64_t *jobs) {
    memset(parity->changed_in, 0, TABLES * parity->columns * sizeof *parity->changed_in);
    for (size_t i = 0; i < changed->count; i++)
        for (size_t table = 0; table < TABLES; table++) parity->changed_in[slot_of(parity, changed->items[i], table)]++;
    size_t planned = 0, left = 0;
    for (size_t i = 0; i < changed->count; i++) {
        if (write_repair(parity, changed->items[i], jobs + planned * parity->width))
            planned++;
        else
            changed->items[left++] = changed->items[i];
    }
    changed->count = left;
    return planned;
}
