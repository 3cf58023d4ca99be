/* What a module's code can change besides allocations: its `__device__` variables, and the heap of malloc(). */
#include "replay.h"

#include <elf.h>
#include <search.h>

/* Modules are also loaded by calls that are made under the main lock. */
static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
static void *variable_names, *heap_users;
static struct { void *module; Ranges *found; } searching;

static int by_text(const void *one, const void *other) { return strcmp(one, other); }

static void add_name(void **names, const char *name) {
    if (!tfind(name, names, by_text)) tsearch(strdup(name), names, by_text);
}

/* The driver finds a variable only by its name, which the module's symbol table gives. */
void module_loaded(const char *cubin, size_t bytes) {
    const Elf64_Ehdr *head = (const Elf64_Ehdr *)cubin;
    if (!cubin || bytes < sizeof *head || memcmp(cubin, ELFMAG, SELFMAG) || head->e_ident[EI_CLASS] != ELFCLASS64 ||
        head->e_shstrndx >= head->e_shnum || head->e_shoff + head->e_shnum * sizeof(Elf64_Shdr) > bytes)
        return;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(cubin + head->e_shoff);
    const char *section_names = cubin + sections[head->e_shstrndx].sh_offset;
    pthread_mutex_lock(&naming);
    for (const Elf64_Shdr *table = sections; table < sections + head->e_shnum; table++) {
        if (table->sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *first = (const Elf64_Sym *)(cubin + table->sh_offset);
        const Elf64_Sym *end = first + table->sh_size / sizeof *first;
        const char *names = cubin + sections[table->sh_link].sh_offset;
        bool allocates = false;
        for (const Elf64_Sym *symbol = first; symbol < end; symbol++) {
            const char *section =
                symbol->st_shndx < head->e_shnum ? section_names + sections[symbol->st_shndx].sh_name : "";
            if (symbol->st_size && !strncmp(section, ".nv.global", 10))
                add_name(&variable_names, names + symbol->st_name);
            allocates |= symbol->st_shndx == SHN_UNDEF && !strcmp(names + symbol->st_name, "malloc");
        }
        for (const Elf64_Sym *symbol = first; allocates && symbol < end; symbol++)
            if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC) add_name(&heap_users, names + symbol->st_name);
    }
    pthread_mutex_unlock(&naming);
}

bool uses_heap(const char *kernel) {
    pthread_mutex_lock(&naming);
    bool found = tfind(kernel, &heap_users, by_text);
    pthread_mutex_unlock(&naming);
    return found;
}

static void look_up(const void *node, VISIT visit, int depth) {
    uint64_t address;
    size_t bytes;
    if ((visit == postorder || visit == leaf) &&
        !cuModuleGetGlobal_v2(&address, &bytes, searching.module, *(char **)node))
        add_range(searching.found, address, bytes);
}

/* Add the variables of these operations' modules. The program is held, so no other thread can load one meanwhile. */
void add_variables(Ranges *ranges, const Operation *operations, size_t count) {
    void **searched = calloc(count, sizeof *searched);
    size_t modules = 0;
    for (const Operation *kernel = operations; kernel < operations + count; kernel++) {
        void *function = kernel->handle;
        if (kernel->type != NODE_KERNEL ||
            (kernel->function->is_kernel && cuKernelGetFunction(&function, kernel->handle)) ||
            cuFuncGetModule(&searched[modules], function))
            continue;
        size_t earlier = 0;
        while (searched[earlier] != searched[modules]) earlier++;
        modules += earlier == modules;
    }
    for (size_t i = 0; i < modules; i++)
        searching.module = searched[i], searching.found = ranges, twalk(variable_names, look_up);
    free(searched);
}
