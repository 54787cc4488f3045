/* The backend for Linux. */

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "internal/static_assert.h"

const char *const ruby_backend_name = "epoll";
const int ruby_backend_events = POLLIN | POLLOUT | POLLPRI;

typedef struct epoll_event queue_report_t;

STATIC_ASSERT(epoll_uses_poll_bits,
              EPOLLIN == POLLIN && EPOLLOUT == POLLOUT && EPOLLPRI == POLLPRI && EPOLLHUP == POLLHUP && EPOLLERR == POLLERR);

static struct epoll_event
epoll_event_for(int fd, uint32_t tag, uint32_t events)
{
    return (struct epoll_event){.events = events, .data.u64 = (uint64_t)tag << 32 | (uint32_t)fd};
}

static int
waker_open(int ends[2])
{
    return ends[0] = ends[1] = adopt_descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

static int
queue_open(int waker)
{
    /* The waker is edge-triggered, so each write is reported although we never read it (epoll(7)). */
    struct epoll_event event = epoll_event_for(-1, 0, EPOLLIN | EPOLLET);
    int queue = adopt_descriptor(epoll_create1(EPOLL_CLOEXEC));

    if (queue < 0 || epoll_ctl(queue, EPOLL_CTL_ADD, waker, &event) == 0) return queue;

    close_descriptor(queue);
    return -1;
}

static void
queue_close(int queue, bool forked)
{
    close_descriptor(queue);
}

int
rb_backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events)
{
    struct epoll_event event = epoll_event_for(fd, tag, events);

    /* Even with no events, a registration would report hang-ups (epoll_ctl(2)). */
    if (!events) return epoll_ctl(backend->queue, EPOLL_CTL_DEL, fd, &event);

    if (epoll_ctl(backend->queue, previous ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) == 0) return 0;
    if (errno != ENOENT && errno != EEXIST) return -1;
    return epoll_ctl(backend->queue, previous ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event);
}

bool
rb_backend_hides_end_p(int fd)
{
    return false;
}

/* epoll_wait counts in milliseconds, which is too coarse for timers. */
static int
epoll_wait_precisely(int queue, struct epoll_event *reports, const struct timespec *timeout)
{
#ifdef SYS_epoll_pwait2
    static rb_atomic_t refused; /* before Linux 5.11 (epoll_wait(2)), or by a sandbox */

    if (ruby_backend_linux_calls && !RUBY_ATOMIC_LOAD(refused)) {
        const int64_t kernel_timespec[] = {timeout->tv_sec, timeout->tv_nsec};
        int count = (int)syscall(SYS_epoll_pwait2, queue, reports, BACKEND_BATCH, kernel_timespec, NULL, 0);

        if (count >= 0 || (errno != ENOSYS && errno != EPERM)) return count;
        RUBY_ATOMIC_SET(refused, 1);
    }
#endif

    struct pollfd state = {.fd = queue, .events = POLLIN};
    int count = ppoll(&state, 1, timeout, NULL);

    return count > 0 ? epoll_wait(queue, reports, BACKEND_BATCH, 0) : count;
}

int
rb_backend_wait(struct backend *backend, const struct timespec *timeout, struct backend_event events[BACKEND_BATCH])
{
    struct epoll_event *reports = (struct epoll_event *)backend->reports;
    bool timed = timeout && (timeout->tv_sec || timeout->tv_nsec);
    int count = timed ? epoll_wait_precisely(backend->queue, reports, timeout) : epoll_wait(backend->queue, reports, BACKEND_BATCH, timeout ? 0 : -1);
    int filled = 0;

    if (count < 0) return errno == EINTR ? 0 : -1;

    for (int i = 0; i < count; i++) {
        uint64_t data = reports[i].data.u64;

        if ((int)data >= 0) events[filled++] = (struct backend_event){(int)data, (uint32_t)(data >> 32), (int)reports[i].events};
    }
    return filled;
}

void
rb_backend_wake(struct backend *backend)
{
    eventfd_write(backend->waker[1], 1);
}
