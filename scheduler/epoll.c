/* The backend for Linux. The contract is in backend.h. */

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#define BACKEND_NAME "epoll"
#define BACKEND_EVENTS (POLLIN | POLLOUT | POLLPRI)

STATIC_ASSERT(epoll_uses_poll_bits,
              EPOLLIN == POLLIN && EPOLLOUT == POLLOUT && EPOLLPRI == POLLPRI && EPOLLHUP == POLLHUP && EPOLLERR == POLLERR);

struct backend {
    int queue;
    int waker;
    struct epoll_event events[BACKEND_BATCH];
};

static struct epoll_event
epoll_event_for(int fd, uint32_t tag, uint32_t events)
{
    return (struct epoll_event){.events = events, .data.u64 = (uint64_t)tag << 32 | (uint32_t)fd};
}

static void
backend_close(struct backend *backend, bool forked)
{
    close_own_descriptor(backend->waker);
    close_own_descriptor(backend->queue);
    backend->queue = backend->waker = -1;
}

static int
backend_open(struct backend *backend)
{
    /* Edge-triggered, each write is reported without our reading the counter. */
    struct epoll_event event = epoll_event_for(-1, 0, EPOLLIN | EPOLLET);

    backend->queue = adopt_descriptor(epoll_create1(EPOLL_CLOEXEC));
    backend->waker = backend->queue < 0 ? -1 : adopt_descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (backend->waker >= 0 && epoll_ctl(backend->queue, EPOLL_CTL_ADD, backend->waker, &event) == 0) return 0;

    backend_close(backend, false);
    return -1;
}

static int
backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events)
{
    struct epoll_event event = epoll_event_for(fd, tag, events);

    /* Even with no events, a registration would report hang-ups. */
    if (!events) return epoll_ctl(backend->queue, EPOLL_CTL_DEL, fd, &event);

    if (epoll_ctl(backend->queue, previous ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) == 0) return 0;
    if (errno != ENOENT && errno != EEXIST) return -1;
    return epoll_ctl(backend->queue, previous ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event);
}

/* epoll_wait counts in milliseconds, which is too coarse for timers. */
static int
epoll_wait_precisely(struct backend *backend, const struct timespec *timeout)
{
#ifdef SYS_epoll_pwait2
    static bool refused; /* before Linux 5.11, or by a sandbox */

    if (linux_shortcuts && !refused) {
        const int64_t kernel_timespec[] = {timeout->tv_sec, timeout->tv_nsec};
        int count = (int)syscall(SYS_epoll_pwait2, backend->queue, backend->events, BACKEND_BATCH, kernel_timespec, NULL, 0);

        if (count >= 0 || (errno != ENOSYS && errno != EPERM)) return count;
        refused = true;
    }
#endif

    struct pollfd queue = {.fd = backend->queue, .events = POLLIN};
    int count = ppoll(&queue, 1, timeout, NULL);

    return count > 0 ? epoll_wait(backend->queue, backend->events, BACKEND_BATCH, 0) : count;
}

static int
backend_wait(struct backend *backend, const struct timespec *timeout)
{
    if (timeout && (timeout->tv_sec || timeout->tv_nsec)) return epoll_wait_precisely(backend, timeout);
    return epoll_wait(backend->queue, backend->events, BACKEND_BATCH, timeout ? 0 : -1);
}

static struct backend_event
backend_event(struct backend *backend, int index)
{
    struct epoll_event event = backend->events[index];

    return (struct backend_event){.fd = (int)event.data.u64, .tag = (uint32_t)(event.data.u64 >> 32), .events = (int)event.events};
}

static void
backend_wake(struct backend *backend)
{
    eventfd_write(backend->waker, 1);
}

static int
backend_watch_child(struct backend *backend, rb_pid_t pid, int *fd)
{
#ifdef SYS_pidfd_open
    if (linux_shortcuts) {
        struct epoll_event event = epoll_event_for(-1, pid, EPOLLIN | EPOLLONESHOT);

        *fd = adopt_descriptor((int)syscall(SYS_pidfd_open, pid, 0));
        return *fd < 0 ? -1 : epoll_ctl(backend->queue, EPOLL_CTL_ADD, *fd, &event);
    }
#endif
    errno = ENOSYS;
    return -1;
}

static void
backend_unwatch_child(struct backend *backend, rb_pid_t pid, int fd)
{
    close_own_descriptor(fd);
}
