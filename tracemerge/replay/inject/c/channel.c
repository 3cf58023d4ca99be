/* The socket to the supervisor. */
#include "replay.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int channel = -1;
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;

const char *setting(const char *name) {
    char variable[64];
    snprintf(variable, sizeof variable, "TRACEMERGE_REPLAY_%s", name);
    const char *value = getenv(variable);
    return value ? value : "";
}

bool channel_open(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", setting("SOCKET"));
    channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (channel >= 0 && connect(channel, (struct sockaddr *)&address, sizeof address)) channel_close();
    return channel >= 0;
}

/* The number is forgotten, since the program's next file may get it. */
void channel_close(void) {
    if (channel >= 0) close(channel);
    channel = -1;
}

int channel_descriptor(void) { return channel; }

static void send_all(const char *data, size_t bytes) {
    while (bytes) {
        ssize_t sent = send(channel, data, bytes, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) return; /* the supervisor has gone, which `receive` will notice */
        data += sent;
        bytes -= sent;
    }
}

static void send_frame(uint32_t kind, const void *data, size_t bytes) {
    if (channel < 0) return;
    uint32_t head[] = {kind, bytes};
    pthread_mutex_lock(&sending);
    send_all((const char *)head, sizeof head);
    send_all(data, bytes);
    pthread_mutex_unlock(&sending);
}

void send_work(const void *records, size_t bytes) { send_frame('W', records, bytes); }

/* A short line needs no allocation, so that a lack of memory can be reported too. */
void report(const char *format, ...) {
    char short_line[512];
    va_list values;
    va_start(values, format);
    int length = vsnprintf(short_line, sizeof short_line, format, values);
    va_end(values);
    if (length < 0) return;
    if (length < (int)sizeof short_line) {
        send_frame('E', short_line, length);
        return;
    }
    char *line = allocate(length + 1, 1);
    if (!line) return;
    va_start(values, format);
    vsnprintf(line, length + 1, format, values);
    va_end(values);
    send_frame('E', line, length);
    free(line);
}

bool receive(Order *order) { return recv(channel, order, sizeof *order, MSG_WAITALL) == sizeof *order; }
