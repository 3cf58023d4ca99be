#define _GNU_SOURCE
#include "containers.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count ? count : 1, item_bytes);
    if (!memory) out_of_memory();
    return memory;
}

void *duplicate(const void *data, size_t bytes) {
    void *copy = allocate(bytes, 1);
    if (copy) memcpy(copy, data, bytes);
    return copy;
}

/* `items` is the address of a list's pointer, whose type differs from list to list. */
bool reserve(void *items, size_t *room, size_t needed, size_t item_bytes) {
    if (needed <= *room) return true;
    size_t new_room = needed > 2 * *room + 8 ? needed : 2 * *room + 8;
    void *old;
    memcpy(&old, items, sizeof old);
    void *grown = new_room <= SIZE_MAX / item_bytes ? realloc(old, new_room * item_bytes) : NULL;
    if (!grown) {
        out_of_memory();
        return false;
    }
    memcpy(items, &grown, sizeof grown);
    *room = new_room;
    return true;
}

bool append_item(void *items, size_t *count, const void *item, size_t item_bytes) {
    memcpy((char *)items + *count * item_bytes, item, item_bytes);
    ++*count;
    return true;
}

typedef struct {
    uint64_t key;
    void *value;
} Entry;

static int by_key(const void *one, const void *other) {
    uint64_t a = ((const Entry *)one)->key, b = ((const Entry *)other)->key;
    return (a > b) - (a < b);
}

static Entry *find_entry(const Map *map, uint64_t key) {
    Entry **found = tfind(&(Entry){key, NULL}, &map->root, by_key);
    return found ? *found : NULL;
}

void *map_get(const Map *map, uint64_t key) {
    Entry *entry = find_entry(map, key);
    return entry ? entry->value : NULL;
}

bool map_set(Map *map, uint64_t key, void *value) {
    Entry *entry = find_entry(map, key);
    if (entry) {
        entry->value = value;
        return true;
    }
    entry = duplicate(&(Entry){key, value}, sizeof *entry);
    if (!entry) return false;
    if (tsearch(entry, &map->root, by_key)) return true;
    free(entry);
    out_of_memory();
    return false;
}

void map_remove(Map *map, uint64_t key) {
    Entry *entry = find_entry(map, key);
    if (entry) tdelete(entry, &map->root, by_key);
    free(entry);
}

void map_clear(Map *map) {
    tdestroy(map->root, free);
    map->root = NULL;
}

const Range *ranges_find(const Ranges *ranges, uint64_t address) {
    for (size_t i = 0; i < ranges->count; i++)
        if (address - ranges->items[i].address < ranges->items[i].bytes) return &ranges->items[i];
    return NULL;
}

bool ranges_remove(Ranges *ranges, Range removed) {
    if (!RESERVE(ranges, ranges->count + 1)) return false;
    uint64_t end = removed.address + removed.bytes;
    for (size_t i = ranges->count; removed.bytes && i--;) {
        Range old = ranges->items[i];
        uint64_t old_end = old.address + old.bytes;
        if (end <= old.address || removed.address >= old_end) continue;
        ranges->items[i] = ranges->items[--ranges->count];
        if (old.address < removed.address)
            ranges->items[ranges->count++] = (Range){old.address, removed.address - old.address};
        if (end < old_end) ranges->items[ranges->count++] = (Range){end, old_end - end};
    }
    return true;
}

bool ranges_add(Ranges *ranges, Range added) {
    if (!added.bytes) return true;
    return RESERVE(ranges, ranges->count + 2) && ranges_remove(ranges, added) && PUSH(ranges, added);
}

uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    return hash;
}
