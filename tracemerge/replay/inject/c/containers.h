/* Memory and containers that survive a failed allocation. Each such failure calls `out_of_memory`, which switches
 * replay off, and leaves the container as it was. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void out_of_memory(void);

/* Returns zeroed memory, or NULL. */
void *allocate(size_t count, size_t item_bytes);
void *duplicate(const void *data, size_t bytes);

/* A list that grows. RESERVE makes room for so many items in all, and PUSH appends one. Both are false on failure. */
#define LIST(Item) \
    struct { \
        Item *items; \
        size_t count, room; \
    }
#define RESERVE(list, needed) reserve(&(list)->items, &(list)->room, needed, sizeof *(list)->items)
#define PUSH(list, ...) \
    (RESERVE(list, (list)->count + 1) && \
     append_item((list)->items, &(list)->count, &(__VA_ARGS__), sizeof *(list)->items))
bool reserve(void *items, size_t *room, size_t needed, size_t item_bytes);
bool append_item(void *items, size_t *count, const void *item, size_t item_bytes);

typedef LIST(uint64_t) Numbers;

/* A map from handles or hashes to pointers that are not NULL. It does not own what they point to. */
typedef struct {
    void *root;
} Map;
void *map_get(const Map *map, uint64_t key);
bool map_set(Map *map, uint64_t key, void *value);
void map_remove(Map *map, uint64_t key);
void map_clear(Map *map);

/* Ranges of addresses, in no order. */
typedef struct {
    uint64_t address, bytes;
} Range;
typedef LIST(Range) Ranges;
const Range *ranges_find(const Ranges *ranges, uint64_t address);
/* Takes these addresses out, which can split a range in two. */
bool ranges_remove(Ranges *ranges, Range removed);
/* Adds a range, in place of whatever it overlaps. */
bool ranges_add(Ranges *ranges, Range added);

/* FNV-1a. Begin with FIRST_HASH, and pass each result to the next call. */
#define FIRST_HASH 0xcbf29ce484222325
uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes);
