/* The seam between the scheduler and the kernel's event queue.
 *
 * A backend defines `struct backend`, BACKEND_NAME, BACKEND_EVENTS (the events
 * that it can watch) and these functions. It knows nothing of fibers or Ruby
 * objects, never raises, and reports failure by returning -1 with errno set.
 *
 * Events are poll(2)'s bits. Reporting is level-triggered: a descriptor comes
 * up in every backend_wait while it is ready. So the scheduler may start to
 * wait at any time, without first having seen EAGAIN, and lose nothing.
 *
 * Only operation.c assumes that bytes move after a readiness report. A backend
 * that completes operations would take its requests there, and finish them the
 * way pool.c finishes a job.
 */

struct backend;

struct backend_event {
    int fd;       /* -1 for a child's exit or a wake-up */
    uint32_t tag; /* as given to backend_watch; or the child's ID; or 0 */
    int events;   /* may include POLLHUP and POLLERR, watched or not */
};

#define BACKEND_BATCH 256

/* Its descriptors are close-on-exec. */
static int backend_open(struct backend *backend);

/* With `forked`, this is a child, and the parent's queue must stay as it is. */
static void backend_close(struct backend *backend, bool forked);

/* Watches `fd` for exactly `events`; none stops watching. `previous` is what
 * the last call for this number gave. It is a hint: the file may have been
 * closed and the number reused since. EPERM means that this kind of file
 * cannot be watched. May be called while another thread is in backend_wait. */
static int backend_watch(struct backend *backend, int fd, uint32_t tag, int previous, int events);

/* Waits up to `timeout` (NULL: for ever) and returns how many events there
 * are, at most BACKEND_BATCH. It may return early. Needs no GVL. */
static int backend_wait(struct backend *backend, const struct timespec *timeout);

/* One of the events of the last backend_wait. */
static struct backend_event backend_event(struct backend *backend, int index);

/* Ends the current or the next backend_wait. Any thread; needs no GVL. */
static void backend_wake(struct backend *backend);

/* Reports the exit of child `pid`, once. Fails if it cannot, as when the child
 * has exited already. If that takes a descriptor, it is stored in `fd`. */
static int backend_watch_child(struct backend *backend, rb_pid_t pid, int *fd);

/* Undoes that call, and perhaps all others for `pid`. A report may come even so. */
static void backend_unwatch_child(struct backend *backend, rb_pid_t pid, int fd);
