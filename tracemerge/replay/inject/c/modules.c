/* What a module's code can change besides allocations: its `__device__` variables, and the heap of malloc(). */
#include "replay.h"

#include <elf.h>

/* Not the main lock, since modules are also loaded by calls that are made under that. */
static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
static LIST(char *) variable_names;
static Map known_variables, heap_users; /* by the hash of their name */

static uint64_t hash_name(const char *name) { return hash_bytes(FIRST_HASH, name, strlen(name)); }

static void add_variable_name(const char *name) {
    if (map_get(&known_variables, hash_name(name))) return;
    char *copy = duplicate(name, strlen(name) + 1);
    if (copy && PUSH(&variable_names, copy))
        map_set(&known_variables, hash_name(name), copy);
    else
        free(copy);
}

static void read_symbols(const char *cubin, const Elf64_Shdr *table) {
    const Elf64_Ehdr *head = (const Elf64_Ehdr *)cubin;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + head->e_shoff);
    const char *section_names = cubin + sections[head->e_shstrndx].sh_offset;
    const char *names = cubin + sections[table->sh_link].sh_offset;
    const Elf64_Sym *first = (const Elf64_Sym *)(cubin + table->sh_offset);
    const Elf64_Sym *end = first + table->sh_size / sizeof *first;
    bool calls_malloc = false;
    for (const Elf64_Sym *symbol = first; symbol < end; symbol++) {
        const char *name = names + symbol->st_name;
        const char *section =
            symbol->st_shndx < head->e_shnum ? section_names + sections[symbol->st_shndx].sh_name : "";
        if (symbol->st_size && !strncmp(section, ".nv.global", strlen(".nv.global"))) add_variable_name(name);
        if (symbol->st_shndx == SHN_UNDEF && !strcmp(name, "malloc")) calls_malloc = true;
    }
    for (const Elf64_Sym *symbol = first; calls_malloc && symbol < end; symbol++)
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
            map_set(&heap_users, hash_name(names + symbol->st_name), &heap_users);
}

/* The driver finds a variable only by its name, which the module's symbol table gives. */
void module_loaded(const char *cubin, size_t bytes) {
    const Elf64_Ehdr *head = (const Elf64_Ehdr *)cubin;
    if (!cubin || bytes < sizeof *head || memcmp(cubin, ELFMAG, SELFMAG) || head->e_ident[EI_CLASS] != ELFCLASS64 ||
        head->e_shstrndx >= head->e_shnum || head->e_shoff + head->e_shnum * sizeof(Elf64_Shdr) > bytes)
        return;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + head->e_shoff);
    pthread_mutex_lock(&naming);
    for (size_t i = 0; i < head->e_shnum; i++)
        if (sections[i].sh_type == SHT_SYMTAB) read_symbols(cubin, &sections[i]);
    pthread_mutex_unlock(&naming);
}

bool uses_heap(const char *kernel) {
    pthread_mutex_lock(&naming);
    bool found = map_get(&heap_users, hash_name(kernel));
    pthread_mutex_unlock(&naming);
    return found;
}

static void *module_of(const Operation *operation) {
    if (operation->type != NODE_KERNEL) return NULL;
    void *function = operation->handle, *module;
    if (operation->function->is_kernel && cuKernelGetFunction(&function, operation->handle)) return NULL;
    return cuFuncGetModule(&module, function) ? NULL : module;
}

/* Adds the variables of these operations' modules. The program is held, so no other thread can load one meanwhile. */
bool add_variables(Ranges *ranges, const Operations *operations) {
    Map searched = {0};
    bool added = true;
    for (size_t i = 0; i < operations->count && added; i++) {
        void *module = module_of(&operations->items[i]);
        if (!module || map_get(&searched, (uintptr_t)module)) continue;
        added = map_set(&searched, (uintptr_t)module, module);
        for (size_t name = 0; name < variable_names.count && added; name++) {
            Range variable;
            if (!cuModuleGetGlobal_v2(&variable.address, &variable.bytes, module, variable_names.items[name]))
                added = ranges_add(ranges, variable);
        }
    }
    map_clear(&searched);
    return added;
}
