/* An erasure code, with which a few gigabytes of parity can undo changes anywhere in a full GPU's memory.
 *
 * The memory is cut into chunks. There are three tables of parity slots, each slot as large as a chunk. Every chunk
 * belongs to one slot of each table, and a slot holds the XOR of its chunks. A changed chunk is rebuilt from any of its
 * slots in which no other chunk has changed, and that may free further slots. This "peeling" is how low-density
 * parity-check codes are decoded. With three tables it succeeds until the changed chunks are about 0.8 of the slots.
 *
 * This file only plans the work, as jobs for the GPU. A job is `width` addresses. The chunk at the first is to become
 * the XOR of the chunks at the others, of which those that are 0 do not count.
 */
#pragma once
#include "containers.h"

enum { CHUNK_BYTES = 64 << 10, TABLES = 3 };

typedef struct {
    const uint64_t *chunks; /* their addresses, in random order, so that neighbours share no slots */
    size_t count;
    uint64_t address; /* of the first slot */
    size_t columns; /* the slots of each table. The chunks lie in rows of this length, and a slot has one of each */
    size_t rows, width;
    size_t *shifts; /* by table and row: how far that row is rotated against the slots */
    uint32_t *changed_in; /* by slot: how many of its chunks are still to be rebuilt */
} Parity;

void shuffle(uint64_t *items, size_t count);
/* The fewest slots with which no two of so many chunks share all three. */
size_t parity_least_slots(size_t chunks);
/* How many addresses the jobs of `parity_encode`, or of one round of `parity_repair`, can take. */
size_t parity_job_room(size_t chunks, size_t slots);
bool parity_begin(Parity *parity, const uint64_t *chunks, size_t count, uint64_t address, size_t slots);
void parity_end(Parity *parity);

/* Plans the filling of all slots. Returns the number of jobs. */
size_t parity_encode(const Parity *parity, uint64_t *jobs);
/* Plans one round of rebuilding, whose jobs can run at once, and takes their chunks out of `changed`, which holds
 * positions in `chunks`. Returns the number of jobs. If that is 0, whatever is left in `changed` is lost. */
size_t parity_repair(Parity *parity, Numbers *changed, uint64_t *jobs);
