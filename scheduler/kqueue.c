/* The backend for macOS and the BSDs. The contract is in backend.h. */

#include <sys/event.h>
#include <sys/param.h>

#define BACKEND_NAME "kqueue"

/* On macOS, EVFILT_EXCEPT fires for ordinary data too. */
#if defined(EVFILT_EXCEPT) && defined(NOTE_OOB) && !defined(__APPLE__)
# define BACKEND_EVENTS (POLLIN | POLLOUT | POLLPRI)
#else
# define BACKEND_EVENTS (POLLIN | POLLOUT)
#endif

static const struct {
    int event;
    int filter;
    unsigned int notes;
} kqueue_filters[] = {
    {POLLIN, EVFILT_READ, 0},
    {POLLOUT, EVFILT_WRITE, 0},
#if BACKEND_EVENTS & POLLPRI
    {POLLPRI, EVFILT_EXCEPT, NOTE_OOB},
#endif
};

struct backend {
    int queue;
    int waker[2]; /* a pipe: EVFILT_USER is missing or broken on some releases */
    struct kevent events[BACKEND_BATCH];
};

static struct kevent
kevent_for(uintptr_t ident, int filter, int flags, unsigned int notes, uint32_t tag)
{
    struct kevent event;

    EV_SET(&event, ident, filter, flags, notes, 0, 0);
    /* udata is an integer before NetBSD 10, and a pointer everywhere else. */
    event.udata = (__typeof__(event.udata))(uintptr_t)tag;
    return event;
}

static int
kqueue_submit(int queue, struct kevent change)
{
    return kevent(queue, &change, 1, NULL, 0, NULL);
}

static void
backend_close(struct backend *backend, bool forked)
{
    close_own_descriptor(backend->waker[0]);
    close_own_descriptor(backend->waker[1]);
    /* A child does not inherit the queue, and may have reused its number. */
    if (!forked) close_own_descriptor(backend->queue);
    backend->queue = backend->waker[0] = backend->waker[1] = -1;
}

static int
backend_open(struct backend *backend)
{
    backend->waker[0] = backend->waker[1] = -1;
    backend->queue = adopt_descriptor(kqueue());
    if (backend->queue >= 0) fcntl(backend->queue, F_SETFD, FD_CLOEXEC);
    if (backend->queue >= 0 && rb_cloexec_pipe(backend->waker) == 0) {
        rb_update_max_fd(backend->waker[0]);
        rb_update_max_fd(backend->waker[1]);
        if (backend_watch(backend, backend->waker[0], 0, 0, POLLIN) == 0) return 0;
    }

    backend_close(backend, false);
    return -1;
}

/* macOS reports no event when the last writer of a named FIFO closes it. Of
 * all FIFOs, only the named ones have a path. */
static bool
kqueue_unreliable_p(int fd)
{
#ifdef __APPLE__
    struct stat status;
    char path[MAXPATHLEN];

    return fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode) && fcntl(fd, F_GETPATH, path) == 0;
#else
    return false;
#endif
}

static int
backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events)
{
    /* Deleting fails, harmlessly, if closing the file has removed the filter. */
    for (int i = 0; i < numberof(kqueue_filters); i++) {
        if (previous & kqueue_filters[i].event) {
            kqueue_submit(backend->queue, kevent_for(fd, kqueue_filters[i].filter, EV_DELETE, 0, 0));
        }
    }

    if (events && kqueue_unreliable_p(fd)) {
        errno = EPERM;
        return -1;
    }

    int added = 0;
    for (int i = 0; i < numberof(kqueue_filters); i++) {
        if (!(events & kqueue_filters[i].event)) continue;

        if (kqueue_submit(backend->queue, kevent_for(fd, kqueue_filters[i].filter, EV_ADD, kqueue_filters[i].notes, tag)) == 0) {
            added |= kqueue_filters[i].event;
        }
        else if (kqueue_filters[i].event != POLLPRI) { /* only sockets and terminals have priority data */
            /* Devices without a filter give EINVAL, ENODEV or EOPNOTSUPP, and a
             * pipe without a reader gives EPIPE: poll(2) knows them all. */
            int error = errno == EBADF || errno == ENOMEM ? errno : EPERM;

            backend_watch(backend, fd, tag, added, 0);
            errno = error;
            return -1;
        }
    }
    return 0;
}

static int
backend_wait(struct backend *backend, const struct timespec *timeout)
{
    int count = kevent(backend->queue, NULL, 0, backend->events, BACKEND_BATCH, timeout);

    return count < 0 && errno == ETIMEDOUT ? 0 : count;
}

static struct backend_event
backend_event(struct backend *backend, int index)
{
    const struct kevent *event = &backend->events[index];
    struct backend_event result = {.fd = (int)event->ident, .tag = (uint32_t)(uintptr_t)event->udata};

    if (event->filter == EVFILT_PROC) return (struct backend_event){.fd = -1, .tag = (uint32_t)event->ident};
    if (result.fd == backend->waker[0]) {
        char bytes[256];

        while (read(result.fd, bytes, sizeof(bytes)) == sizeof(bytes)) continue;
        result.fd = -1;
        return result;
    }

    for (int i = 0; i < numberof(kqueue_filters); i++) {
        if ((int)event->filter == kqueue_filters[i].filter) result.events = kqueue_filters[i].event;
    }

#ifndef __APPLE__ /* where each filter has its own EOF, and poll(2) confuses them */
    /* EV_EOF may mean a half-close, a hang-up or an error, and may concern the
     * other direction too. EVFILT_EXCEPT may also fire for it. */
    if (event->flags & EV_EOF) {
        struct pollfd state = {.fd = result.fd, .events = POLLIN | POLLOUT | POLLPRI};

        if (result.events == POLLPRI) result.events = POLLHUP;
        if (poll(&state, 1, 0) > 0) result.events |= state.revents & ~POLLNVAL;
    }
#endif
    return result;
}

static void
backend_wake(struct backend *backend)
{
    /* If the pipe is full, the queue is awake already. */
    while (write(backend->waker[1], "", 1) < 0 && errno == EINTR) continue;
}

static int
backend_watch_child(struct backend *backend, rb_pid_t pid, int *fd)
{
    return kqueue_submit(backend->queue, kevent_for(pid, EVFILT_PROC, EV_ADD | EV_ONESHOT, NOTE_EXIT, 0));
}

static void
backend_unwatch_child(struct backend *backend, rb_pid_t pid, int fd)
{
    kqueue_submit(backend->queue, kevent_for(pid, EVFILT_PROC, EV_DELETE, 0, 0));
}
