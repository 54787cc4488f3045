/* The backend for macOS and the BSDs. */

#include <sys/event.h>
#include <sys/param.h>
#include <sys/stat.h>

typedef struct kevent queue_report_t;

/* On macOS, EVFILT_EXCEPT fires for ordinary data too (xnu, bsd/kern/uipc_socket.c, filt_soread_common). */
#if defined(EVFILT_EXCEPT) && defined(NOTE_OOB) && !defined(__APPLE__)
# define KQUEUE_EVENTS (POLLIN | POLLOUT | POLLPRI)
#else
# define KQUEUE_EVENTS (POLLIN | POLLOUT)
#endif

const char *const ruby_backend_name = "kqueue";
const int ruby_backend_events = KQUEUE_EVENTS;

static const struct {
    int event;
    int filter;
    unsigned int notes;
} kqueue_filters[] = {
    {POLLIN, EVFILT_READ, 0},
    {POLLOUT, EVFILT_WRITE, 0},
#if KQUEUE_EVENTS & POLLPRI
    {POLLPRI, EVFILT_EXCEPT, NOTE_OOB},
#endif
};

#define KQUEUE_FILTER_COUNT ((int)(sizeof(kqueue_filters) / sizeof(kqueue_filters[0])))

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

/* A pipe, since EVFILT_USER is missing or broken on some releases (libuv, src/unix/async.c). */
static int
waker_open(int ends[2])
{
    if (pipe(ends) < 0) return -1;

    for (int i = 0; i < 2; i++) {
        if ((ends[i] = adopt_descriptor(ends[i])) < 0) continue;

        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
        fcntl(ends[i], F_SETFL, O_NONBLOCK);
    }
    if (ends[0] >= 0 && ends[1] >= 0) return 0;

    close_descriptor(ends[0]);
    close_descriptor(ends[1]);
    return -1;
}

static int
queue_open(int waker)
{
    int queue = adopt_descriptor(kqueue());

    if (queue < 0) return -1;

    fcntl(queue, F_SETFD, FD_CLOEXEC);
    if (kqueue_submit(queue, kevent_for(waker, EVFILT_READ, EV_ADD, 0, 0)) == 0) return queue;

    close_descriptor(queue);
    return -1;
}

static void
queue_close(int queue, bool forked)
{
    /* A child does not inherit the queue (kqueue(2)), and may have reused its number. */
    if (!forked) close_descriptor(queue);
}

/* macOS has no event for the end of a named FIFO, which only its path tells from a pipe (libuv,
 * src/unix/kqueue.c). Its select(2) sees the end only until a read has met it (xnu,
 * bsd/miscfs/fifofs/fifo_vnops.c, fifo_read). */
bool
rb_backend_hides_end_p(int fd)
{
#ifdef __APPLE__
    struct stat status;
    char path[MAXPATHLEN];

    return fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode) && fcntl(fd, F_GETPATH, path) == 0;
#else
    return false;
#endif
}

/* Regular files and directories are accepted, but not reported as poll(2) would (kqueue(2), Vnodes). */
static bool
kqueue_unreliable_p(int fd)
{
    struct stat status;

    if (fstat(fd, &status) < 0) return false;
    return S_ISREG(status.st_mode) || S_ISDIR(status.st_mode) || (S_ISFIFO(status.st_mode) && rb_backend_hides_end_p(fd));
}

int
rb_backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events)
{
    /* Deleting fails, harmlessly, if closing the file has removed the filter. */
    for (int i = 0; i < KQUEUE_FILTER_COUNT; i++) {
        if (previous & kqueue_filters[i].event) {
            kqueue_submit(backend->queue, kevent_for(fd, kqueue_filters[i].filter, EV_DELETE, 0, 0));
        }
    }

    if (events && kqueue_unreliable_p(fd)) {
        errno = EPERM;
        return -1;
    }

    int added = 0;
    for (int i = 0; i < KQUEUE_FILTER_COUNT; i++) {
        if (!(events & kqueue_filters[i].event)) continue;

        if (kqueue_submit(backend->queue, kevent_for(fd, kqueue_filters[i].filter, EV_ADD, kqueue_filters[i].notes, tag)) == 0) {
            added |= kqueue_filters[i].event;
        }
        else if (kqueue_filters[i].event != POLLPRI) { /* only sockets and terminals have priority data */
            /* Devices without a filter give EINVAL, ENODEV or EOPNOTSUPP, and a
             * pipe without a reader gives EPIPE: poll(2) knows them all. */
            int error = errno == EBADF || errno == ENOMEM ? errno : EPERM;

            rb_backend_watch(backend, fd, tag, added, 0);
            errno = error;
            return -1;
        }
    }
    return 0;
}

static struct backend_event
kqueue_event(const struct kevent *event)
{
    struct backend_event result = {.fd = (int)event->ident, .tag = (uint32_t)(uintptr_t)event->udata};

    for (int i = 0; i < KQUEUE_FILTER_COUNT; i++) {
        if ((int)event->filter == kqueue_filters[i].filter) result.events = kqueue_filters[i].event;
    }

    /* The filter of a revoked terminal fires once and is gone (xnu, bsd/kern/tty_ptmx.c). */
    if (event->flags & EV_ONESHOT) result.events |= POLLHUP | POLLNVAL;

#ifndef __APPLE__ /* on macOS each filter has its own EOF, and poll(2) would mix them up */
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

int
rb_backend_wait(struct backend *backend, const struct timespec *timeout, struct backend_event events[BACKEND_BATCH])
{
    struct kevent *reports = (struct kevent *)backend->reports;
    int count = kevent(backend->queue, NULL, 0, reports, BACKEND_BATCH, timeout), filled = 0;

    /* ETIMEDOUT is not documented, but happens (golang/go#59679). */
    if (count < 0) return errno == EINTR || errno == ETIMEDOUT ? 0 : -1;

    for (int i = 0; i < count; i++) {
        char bytes[256];

        if ((int)reports[i].ident != backend->waker[0]) events[filled++] = kqueue_event(&reports[i]);
        else while (read(backend->waker[0], bytes, sizeof(bytes)) == sizeof(bytes)) continue;
    }
    return filled;
}

void
rb_backend_wake(struct backend *backend)
{
    /* If the pipe is full, the queue is awake already. */
    while (write(backend->waker[1], "", 1) < 0 && errno == EINTR) continue;
}
