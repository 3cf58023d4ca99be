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
    return getenv(variable) ? getenv(variable) : "";
}

int channel_open(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", setting("SOCKET"));
    channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (channel >= 0 && connect(channel, (struct sockaddr *)&address, sizeof address)) close(channel), channel = -1;
    return channel;
}

static void send_all(const char *data, size_t bytes) {
    while (bytes) {
        ssize_t sent = send(channel, data, bytes, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return; /* the supervisor has gone, which `receive` will notice */
        if (sent > 0) data += sent, bytes -= sent;
    }
}

static void send_frame(uint32_t kind, const void *data, size_t bytes) {
    uint32_t head[] = {kind, bytes};
    pthread_mutex_lock(&sending);
    send_all((const char *)head, sizeof head);
    send_all(data, bytes);
    pthread_mutex_unlock(&sending);
}

void send_work(const void *records, size_t bytes) { send_frame('W', records, bytes); }

void report(const char *format, ...) {
    va_list values;
    char *line;
    va_start(values, format);
    int length = vasprintf(&line, format, values);
    va_end(values);
    if (length < 0) return;
    send_frame('E', line, length);
    free(line);
}

bool receive(Order *order) { return recv(channel, order, sizeof *order, MSG_WAITALL) == sizeof *order; }
