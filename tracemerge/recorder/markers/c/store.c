/* Spans go straight into a mapped file. So there is no buffer to flush and no thread, and what was marked outlives
 * SIGKILL, _exit and exec. The fast path takes no lock and makes no system call. */
#define _GNU_SOURCE
#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

enum {
    FORMAT = 1,
    BLOCK_SPANS = 64, /* what a thread claims at a time */
    FIRST_SEGMENT = 1 << 16,
    LARGEST_SEGMENT = 1 << 22,
    BUCKETS = 1 << 14,
    CACHED_NAMES = 1 << 16 /* programs that put a counter in their names must not grow for ever */
};
enum { UNOPENED, STORING, OFF };

typedef struct {
    char magic[8];
    uint32_t format;
    int32_t pid;
    char boot_id[36];
    uint32_t cut_short;
    int64_t exited_ns;
} Header;

typedef struct Name {
    struct Name *next;
    uint64_t stored; /* the generation that stored it, and below that its number */
    size_t length;
    char text[];
} Name;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int state, pid, spans_file = -1, names_file = -1;
static uint32_t generation = 1; /* rises whenever the files change: after a fork or a restart */
static uint32_t stored_names, cached_names;
static size_t spans_bytes, names_bytes;
static Span *segment, *unclaimed, *segment_end;
static Name *buckets[BUCKETS];
static char folder[PATH_MAX];

static __thread struct {
    Span *next, *end;
    uint32_t generation, tid;
} block;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void note(size_t offset, const void *value, size_t size) {
    if (spans_file >= 0 && pwrite(spans_file, value, size, offset) < 0) return;
}

/* The functions from here to `prepare` run under the lock, and return 0 or an errno. */

/* Writing past `ulimit -f` would kill the program. */
static int within_limit(size_t bytes) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_FSIZE, &limit) && bytes > limit.rlim_cur ? EFBIG : 0;
}

static int create(int *file, int64_t stamp, const char *suffix) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%d-%lld.%s", folder, pid, (long long)stamp, suffix);
    *file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return *file < 0 ? errno : 0;
}

static int open_files(void) {
    Header header = {"TMMARKS", FORMAT, pid, "", 0, 0};
    int64_t stamp = now_ns();
    int boot = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC), error;
    if (boot >= 0) {
        if (read(boot, header.boot_id, sizeof header.boot_id) < 0) header.boot_id[0] = 0;
        close(boot);
    }
    if ((error = within_limit(sizeof header)) || (error = create(&names_file, stamp, "names")) ||
        (error = create(&spans_file, stamp, "spans")))
        return error;
    return write(spans_file, &header, sizeof header) == sizeof header ? 0 : ENOSPC;
}

static int grow(void) {
    size_t bytes = !spans_bytes ? FIRST_SEGMENT : spans_bytes < LARGEST_SEGMENT ? spans_bytes : LARGEST_SEGMENT;
    int error = within_limit(spans_bytes + bytes);
    /* Claim the blocks first: on a full disk, a store into a hole would kill the program. */
    while (!error && (error = posix_fallocate(spans_file, spans_bytes, bytes)) == EINTR) error = 0;
    if (error) return error;
    Span *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, spans_file, spans_bytes);
    if (mapped == MAP_FAILED) return errno;
    /* Open spans may lie in the full segment. It stays mapped, but leaves the program's resident memory. */
    if (segment) madvise(segment, (segment_end - segment) * sizeof(Span), MADV_DONTNEED);
    segment = mapped;
    unclaimed = mapped + (spans_bytes ? 0 : BLOCK_SPANS); /* the first block holds the header */
    segment_end = mapped + bytes / sizeof(Span);
    spans_bytes += bytes;
    return 0;
}

static int claim_block(void) {
    int error = unclaimed == segment_end ? grow() : 0;
    if (error) return error;
    if (block.generation != generation) block.tid = syscall(SYS_gettid);
    block.generation = generation;
    block.next = unclaimed;
    block.end = unclaimed += BLOCK_SPANS;
    return 0;
}

static Name **bucket_of(const char *text, size_t length) {
    uint64_t hash = length, word;
    for (; length >= sizeof word; text += sizeof word, length -= sizeof word) {
        memcpy(&word, text, sizeof word);
        hash = (hash ^ word ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    }
    for (word = 0; length; length--) word = word << 8 | (unsigned char)*text++;
    return &buckets[((hash ^ word ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> 40) % BUCKETS];
}

/* Needs no lock: entries are only ever added, at the front. */
static Name *cached(const char *text, size_t length) {
    Name *name = LOAD(*bucket_of(text, length));
    while (name && (name->length != length || memcmp(name->text, text, length))) name = name->next;
    return name;
}

static int store_name(const char *text, size_t length, uint32_t *number) {
    Name *name = cached(text, length);
    if (name && name->stored >> 32 == generation) {
        *number = (uint32_t)name->stored;
        return 0;
    }
    Name *added = malloc(sizeof(Name) + length + 1);
    if (!added) return ENOMEM;
    memcpy(added->text, text, length);
    added->text[length] = 0;
    int error = within_limit(names_bytes += length + 1);
    ssize_t written = error ? 0 : write(names_file, added->text, length + 1);
    if (!error && (size_t)written != length + 1) error = written < 0 ? errno : ENOSPC;
    *number = stored_names++;
    added->stored = (uint64_t)generation << 32 | *number;
    if (!error && !name && cached_names < CACHED_NAMES) {
        cached_names++;
        added->length = length;
        added->next = *bucket_of(text, length);
        STORE(*bucket_of(text, length), added);
        return 0;
    }
    if (!error && name) STORE(name->stored, added->stored);
    free(added);
    return error;
}

/* The slow path: see that the name has a number, and the thread a free span. */
static int prepare(const char *text, size_t length, uint32_t *number) {
    int programs_errno = errno, error = 0;
    pthread_mutex_lock(&lock);
    if (state == UNOPENED) {
        const char *named = getenv("TRACEMERGE_MARKS");
        snprintf(folder, sizeof folder, "%s", named ? named : "");
        STORE(state, *folder ? STORING : OFF);
        if (*folder) error = open_files();
    }
    if (state == STORING && !error) error = store_name(text, length, number);
    if (state == STORING && !error && (block.generation != generation || block.next == block.end))
        error = claim_block();
    if (error) {
        note(offsetof(Header, cut_short), &(uint32_t){1}, sizeof(uint32_t));
        STORE(state, OFF);
        fprintf(stderr, "tracemerge: cannot store markers in %s (%s). The program goes on.\n", folder, strerror(error));
    }
    int ready = state == STORING;
    pthread_mutex_unlock(&lock);
    errno = programs_errno;
    return ready;
}

Span *span_open(const char *text, size_t length, Kind kind) {
    if (LOAD(state) == OFF) return NULL;
    Name *name = cached(text, length);
    uint64_t stored = name ? LOAD(name->stored) : 0;
    uint32_t number = (uint32_t)stored, current = LOAD(generation);
    int ready = stored >> 32 == current && block.generation == current && block.next != block.end;
    if (!ready && !prepare(text, length, &number)) return NULL;
    Span *span = block.next++;
    *span = (Span){0, 0, block.tid, number, kind, pid};
    STORE(span->start_ns, now_ns()); /* last, since it tells a reader that the span is whole */
    return span;
}

int span_is_ours(const Span *span) { return span && span->pid == pid; }

void span_close(Span *span) {
    if (span_is_ours(span)) STORE(span->end_ns, now_ns());
}

/* Forget the files, so that the next span opens new ones. */
static void forget_and_unlock(void) {
    if (spans_file >= 0) close(spans_file);
    if (names_file >= 0) close(names_file);
    spans_file = names_file = -1;
    spans_bytes = names_bytes = stored_names = 0;
    segment = unclaimed = segment_end = NULL;
    pid = getpid();
    STORE(generation, generation + 1);
    STORE(state, UNOPENED);
    pthread_mutex_unlock(&lock);
}

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

/* Python calls this when it starts or stops recording its own process. */
PUBLIC void tracemerge_restart(void) {
    take_lock();
    forget_and_unlock();
}

__attribute__((constructor)) static void loaded(void) {
    pid = getpid();
    pthread_atfork(take_lock, release_lock, forget_and_unlock);
}

__attribute__((destructor)) static void exiting(void) {
    note(offsetof(Header, exited_ns), &(int64_t){now_ns()}, sizeof(int64_t));
}
