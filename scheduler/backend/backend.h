#ifndef SCHEDULER_BACKEND_H
#define SCHEDULER_BACKEND_H
/* The kernel's event queue. This layer knows nothing of fibers or Ruby objects,
 * needs no GVL, never raises, and reports failure by -1 or NULL with errno set.
 *
 * Events are poll(2)'s bits. Reporting is level-triggered: a descriptor comes
 * up in every rb_backend_wait while it is ready. So the scheduler may start to
 * wait at any time, without first having seen EAGAIN, and lose nothing.
 */

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

struct backend;

struct backend_event {
    int fd;
    uint32_t tag; /* as given to rb_backend_watch */
    int events;   /* may include POLLHUP and POLLERR, watched or not; POLLNVAL if the watch has ended by itself */
};

#define BACKEND_BATCH 256

extern const char *const ruby_backend_name;

/* The events that it can watch. */
extern const int ruby_backend_events;

/* Whether to use the calls that only Linux has. RUBY_BUILTIN_SCHEDULER_PORTABLE
 * turns them off, so that the other systems' paths can be tested on Linux. */
extern bool ruby_backend_linux_calls;

void rb_backend_initialize(void);

/* Its descriptors are close-on-exec, and never 0, 1 or 2. */
struct backend *rb_backend_open(void);

/* With `forked`, this is a child, and the parent's queue must stay as it is. */
void rb_backend_close(struct backend *backend, bool forked);

/* Starts again with a queue that watches nothing. `lost` means that somebody else has closed
 * its descriptors. They are not closed again, since their numbers may have been reused. */
int rb_backend_renew(struct backend *backend, bool lost);

/* Whether `fd` belongs to any backend. Async-signal-safe. */
bool rb_backend_owns_p(int fd);

/* Watches `fd` for exactly `events`; none stops watching. `previous` is what
 * the last call for this number gave. It is a hint: the file may have been
 * closed and the number reused since. EPERM means that this kind of file
 * cannot be watched. May be called while another thread is in rb_backend_wait. */
int rb_backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events);

/* Whether `fd` can reach end of file without the backend or select(2) reporting it ready. */
bool rb_backend_hides_end_p(int fd);

/* Waits up to `timeout` (NULL: for ever), and returns how many of `events` it has
 * filled. A descriptor may have several. It may return 0 early, and fails only
 * if the queue is broken. */
int rb_backend_wait(struct backend *backend, const struct timespec *timeout, struct backend_event events[BACKEND_BATCH]);

/* Ends the current or the next rb_backend_wait, even one with no time to wait. Any thread. */
void rb_backend_wake(struct backend *backend);

#endif /* SCHEDULER_BACKEND_H */
