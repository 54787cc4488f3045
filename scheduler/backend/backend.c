/* What the backends share: their descriptors. The contract is in backend.h. */

#include "ruby/internal/config.h"

#if defined(BUILTIN_SCHEDULER_EPOLL) || defined(BUILTIN_SCHEDULER_KQUEUE)

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "ruby/atomic.h"
#include "scheduler/backend/backend.h"

/* It is reused and never freed, so that rb_backend_owns_p needs no lock. */
struct backend {
    struct backend *next;
    rb_atomic_t taken;
    volatile int queue;
    volatile int waker[2]; /* the ends to watch and to write, which may be the same */
    uint64_t reports[];    /* room for the kernel's events, which would cost a page of a fiber's stack */
};

static struct backend *backends;

bool ruby_backend_linux_calls;

/* Accepts -1 and keeps errno, for use on the way out of a failure. */
static void
close_descriptor(int fd)
{
    int error = errno;

    if (fd >= 0) close(fd);
    errno = error;
}

/* Moves a new descriptor above 2, so that it cannot pass for a closed stdin, stdout or stderr. Accepts -1. */
static int
adopt_descriptor(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO) return fd;

    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close_descriptor(fd);
    return moved;
}

/* Each backend defines these, queue_report_t and the rest of backend.h. */
static int queue_open(int waker);
static void queue_close(int queue, bool forked);
static int waker_open(int ends[2]);

#ifdef BUILTIN_SCHEDULER_EPOLL
# include "scheduler/backend/epoll.c"
#else
# include "scheduler/backend/kqueue.c"
#endif

static void
waker_close(int watched, int written)
{
    if (written != watched) close_descriptor(written);
    close_descriptor(watched);
}

void
rb_backend_initialize(void)
{
#ifdef __linux__
    ruby_backend_linux_calls = !getenv("RUBY_BUILTIN_SCHEDULER_PORTABLE");
#endif
}

static struct backend *
backend_take(void)
{
    struct backend *backend;

    for (backend = RUBY_ATOMIC_PTR_LOAD(backends); backend; backend = backend->next) {
        if (!RUBY_ATOMIC_EXCHANGE(backend->taken, 1)) return backend;
    }
    if (!(backend = malloc(sizeof(*backend) + BACKEND_BATCH * sizeof(queue_report_t)))) return NULL;

    *backend = (struct backend){.taken = 1, .queue = -1, .waker = {-1, -1}};
    do {
        backend->next = RUBY_ATOMIC_PTR_LOAD(backends);
    } while (RUBY_ATOMIC_PTR_CAS(backends, backend->next, backend) != backend->next);
    return backend;
}

struct backend *
rb_backend_open(void)
{
    struct backend *backend = backend_take();

    if (!backend || rb_backend_renew(backend, true) == 0) return backend;

    RUBY_ATOMIC_SET(backend->taken, 0);
    return NULL;
}

void
rb_backend_close(struct backend *backend, bool forked)
{
    int queue = backend->queue, watched = backend->waker[0], written = backend->waker[1];

    backend->queue = backend->waker[0] = backend->waker[1] = -1;
    queue_close(queue, forked);
    waker_close(watched, written);
    RUBY_ATOMIC_SET(backend->taken, 0);
}

int
rb_backend_renew(struct backend *backend, bool lost)
{
    int waker[2] = {backend->waker[0], backend->waker[1]}, former = backend->queue;

    if (lost) backend->queue = backend->waker[0] = backend->waker[1] = -1;
    if (lost && waker_open(waker) < 0) return -1;

    int queue = queue_open(waker[0]);
    if (queue < 0) {
        if (lost) waker_close(waker[0], waker[1]);
        return -1;
    }

    backend->queue = queue;
    backend->waker[0] = waker[0];
    backend->waker[1] = waker[1];
    if (!lost) queue_close(former, false);
    return 0;
}

bool
rb_backend_owns_p(int fd)
{
    for (const struct backend *backend = RUBY_ATOMIC_PTR_LOAD(backends); backend; backend = backend->next) {
        if (fd == backend->queue || fd == backend->waker[0] || fd == backend->waker[1]) return true;
    }
    return false;
}

#endif
