/* kqueue(2) over epoll, for tests only. It has what the backend uses, and aborts at anything else.
 *
 * Linked into a program, it also replaces those of the C library's functions that
 * behave differently on FreeBSD or, with -DEMULATE_MACOS, on macOS.
 *
 *   KQUEUE_SWITCHES="+eprototype -backlog"  turns the behaviours below on and off
 *   KQUEUE_LOG=FILE                         gets a line for each new queue
 */

#include "ruby/internal/config.h"
#undef _FORTIFY_SOURCE /* it would define some of these functions too */

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/event.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef EMULATE_MACOS
# define MACOS true
#else
# define MACOS false
#endif

enum { SPLIT, CLOSE, FORK, BACKLOG, FIFO, REVOKE, WAITID, PROTOTYPE, SWITCH_COUNT };

static struct {
    const char *name;
    bool on;
} switches[SWITCH_COUNT] = {
    /* One batch has a descriptor's READ and WRITE as two events (kqueue(2)). */
    [SPLIT] = {"split", true},
    /* Closing a descriptor removes its filters, even if the file stays open (kqueue(2)). */
    [CLOSE] = {"close", true},
    /* A child does not inherit the queue (kqueue(2)). */
    [FORK] = {"fork", true},
    /* At most 128 connections await accept. Those to this process's own ports are reset beyond that. */
    [BACKLOG] = {"backlog", true},
    /* A named FIFO's end has no event (libuv, src/unix/kqueue.c), and is not
     * ready after one read has met it (xnu, bsd/miscfs/fifofs/fifo_vnops.c). */
    [FIFO] = {"fifo", MACOS},
    /* A terminal's hang-up is reported once, and removes the filter (xnu, bsd/kern/tty_ptmx.c). */
    [REVOKE] = {"revoke", MACOS},
    /* waitid also returns for a stopped child (golang/go#19314). */
    [WAITID] = {"waitid", MACOS},
    /* A write to a broken socket fails with EPROTOTYPE, as with some VPNs (libuv, src/unix/stream.c). */
    [PROTOTYPE] = {"eprototype", false},
};

#define ON(name) (switches[name].on)
#define LONGEST_BACKLOG 128
#define DESCRIPTOR_LIMIT (1 << 20)
#define BATCH 256

#define REPLACED(X) X(close) X(fclose) X(dup2) X(dup3) X(fcntl) X(read) X(write) X(writev) X(poll) X(listen) X(connect) X(waitid)
#define DECLARE(name) static __typeof__(name) *real_##name;
REPLACED(DECLARE)

enum kind { OTHER, REGULAR, DEVICE, NAMED_FIFO };
enum { READ, WRITE, FILTER_COUNT };

/* One descriptor's filters in one queue. */
struct note {
    struct note *next;
    struct queue *queue;
    enum kind kind;
    bool added[FILTER_COUNT];
    void *udata[FILTER_COUNT];
    unsigned int turn;
};

struct queue {
    int fd;
};

static struct {
    struct queue *queue; /* if it is one */
    struct note *notes;
    atomic_bool known;    /* closing it concerns us; the others need no lock */
    atomic_bool end_read; /* of a named FIFO */
    in_port_t port;       /* if it listens */
} descriptors[DESCRIPTOR_LIMIT];

static int highest, listeners[1 << 16]; /* by port, the descriptor plus one */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t process; /* a child of vfork shares our memory, but not our descriptors */

static void
unsupported(const char *what)
{
    (void)fprintf(stderr, "the kqueue emulator does not support %s\n", what);
    abort();
}

static int
fail(int error)
{
    errno = error;
    return -1;
}

static bool
valid_p(int fd)
{
    return fd >= 0 && fd < DESCRIPTOR_LIMIT;
}

static enum kind
kind_of(int fd)
{
    struct stat status;
    struct statfs system;

    if (fstat(fd, &status) < 0) return OTHER;
    if (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) return REGULAR;
    if (S_ISCHR(status.st_mode)) return DEVICE;
    return S_ISFIFO(status.st_mode) && fstatfs(fd, &system) == 0 && system.f_type != PIPEFS_MAGIC ? NAMED_FIFO : OTHER;
}

/* The functions from here to change_apply need the lock. */

static void
remember(int fd)
{
    if (!valid_p(fd)) unsupported("so many descriptors");
    descriptors[fd].known = true;
    highest = MAX(highest, fd);
}

static struct note **
note_link(const struct queue *queue, int fd)
{
    struct note **link = &descriptors[fd].notes;

    while (*link && (*link)->queue != queue) link = &(*link)->next;
    return link;
}

static void
note_free(struct note **link)
{
    struct note *note = *link;

    if (note) *link = note->next;
    free(note);
}

/* Tells epoll, and frees a note that has no filter left. */
static int
note_commit(struct note **link, int fd)
{
    const struct note *note = *link;
    struct epoll_event event = {.events = (note->added[READ] ? EPOLLIN | EPOLLRDHUP : 0) | (note->added[WRITE] ? EPOLLOUT : 0), .data.fd = fd};

    if (!event.events) {
        epoll_ctl(note->queue->fd, EPOLL_CTL_DEL, fd, &event);
        note_free(link);
        return 0;
    }
    if (note->kind == REGULAR) return 0; /* accepted and silent, as at the file's end */

    /* So that the end, which we hide, does not keep waking us. */
    if (note->kind == NAMED_FIFO && ON(FIFO)) event.events |= EPOLLET;
    if (epoll_ctl(note->queue->fd, EPOLL_CTL_MOD, fd, &event) == 0 || epoll_ctl(note->queue->fd, EPOLL_CTL_ADD, fd, &event) == 0) return 0;

    int error = errno == EPERM ? EINVAL : errno;
    note_free(link);
    return fail(error);
}

static void
queue_forget(int number)
{
    struct queue *queue = descriptors[number].queue;

    descriptors[number].queue = NULL;
    for (int fd = 0; fd <= highest; fd++) {
        if (descriptors[fd].queue != queue) continue;

        queue->fd = fd; /* it lives on in a duplicate */
        return;
    }
    for (int fd = 0; fd <= highest; fd++) note_free(note_link(queue, fd));
    free(queue);
}

/* Turns what epoll said of `fd` into at most `room` events. */
static int
note_report(struct note **link, int fd, uint32_t ready, struct kevent *events, int room)
{
    static const uint32_t wanted[] = {[READ] = EPOLLIN | EPOLLRDHUP, [WRITE] = EPOLLOUT};
    struct note *note = *link;
    bool hidden_end = note->kind == NAMED_FIFO && ON(FIFO), revoked = note->kind == DEVICE && ready & EPOLLHUP && ON(REVOKE);
    unsigned int first = note->turn++;
    int count = 0;

    if (hidden_end) ready &= ~EPOLLHUP;
    for (unsigned int i = 0; i < FILTER_COUNT && count < room; i++) {
        unsigned int filter = (first + i) % FILTER_COUNT;
        bool end = ready & (EPOLLHUP | EPOLLERR | (filter == READ ? EPOLLRDHUP : 0));

        if (!note->added[filter] || !(end || ready & wanted[filter])) continue;

        EV_SET(&events[count++], fd, filter == READ ? EVFILT_READ : EVFILT_WRITE, (end ? EV_EOF : 0) | (revoked ? EV_ONESHOT : 0), 0, 0, note->udata[filter]);
        if (revoked) note->added[filter] = false;
    }
    if (count && (revoked || hidden_end)) note_commit(link, fd);
    return count;
}

static int
change_apply(struct queue *queue, const struct kevent *change)
{
    int fd = (int)change->ident, filter = change->filter == EVFILT_READ ? READ : WRITE;

    if (change->filter != EVFILT_READ && change->filter != EVFILT_WRITE) unsupported("this filter");
    if ((change->flags != EV_ADD && change->flags != EV_DELETE) || change->fflags) unsupported("these flags");
    if (!valid_p(fd) || real_fcntl(fd, F_GETFD) < 0) return fail(EBADF);

    struct note **link = note_link(queue, fd);
    if (change->flags == EV_DELETE && !(*link && (*link)->added[filter])) return fail(ENOENT);
    if (!*link) {
        if (!(*link = malloc(sizeof(**link)))) return fail(ENOMEM);

        **link = (struct note){.queue = queue, .kind = kind_of(fd)};
        remember(fd);
    }
    (*link)->added[filter] = change->flags == EV_ADD;
    (*link)->udata[filter] = change->udata;
    return note_commit(link, fd);
}

static void
log_queue(void)
{
    const char *path = getenv("KQUEUE_LOG");
    int log = path ? open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600) : -1;

    if (log < 0) return;

    dprintf(log, "%d\n", (int)process);
    real_close(log);
}

int
kqueue(void)
{
    struct queue *queue = malloc(sizeof(*queue));
    int fd = queue ? epoll_create1(0) : -1;

    if (fd < 0) {
        free(queue);
        return -1;
    }
    pthread_mutex_lock(&lock);
    remember(fd);
    queue->fd = fd;
    descriptors[fd].queue = queue;
    pthread_mutex_unlock(&lock);
    log_queue();
    return fd;
}

int
kevent(int number, const struct kevent *changes, int change_count, struct kevent *events, int room, const struct timespec *timeout)
{
    struct epoll_event ready[BATCH];
    struct pollfd state = {.fd = number, .events = POLLIN};
    int count = 0;

    if (change_count && room) unsupported("changing and waiting in one call");

    pthread_mutex_lock(&lock);
    struct queue *queue = valid_p(number) ? descriptors[number].queue : NULL;
    if (!queue) count = fail(EBADF);
    for (int i = 0; i < change_count && count == 0; i++) count = change_apply(queue, &changes[i]);
    pthread_mutex_unlock(&lock);
    if (count < 0 || !room) return count;

    if ((!timeout || timeout->tv_sec || timeout->tv_nsec) && ppoll(&state, 1, timeout, NULL) < 0) return -1;

    /* Collected under the lock, no event can be older than the last change. */
    pthread_mutex_lock(&lock);
    int found = descriptors[number].queue == queue ? epoll_wait(number, ready, MIN(room, BATCH), 0) : fail(EBADF);
    for (int i = 0; i < found; i++) {
        struct note **link = note_link(queue, ready[i].data.fd);

        /* Each of the remaining descriptors keeps one place, so that none starves. */
        if (*link) count += note_report(link, ready[i].data.fd, ready[i].events, events + count, ON(SPLIT) ? room - count - (found - i - 1) : 1);
    }
    pthread_mutex_unlock(&lock);
    return found < 0 ? -1 : count;
}

static void
before_close(int fd)
{
    if (!valid_p(fd) || !descriptors[fd].known || getpid() != process) return;

    int error = errno;
    pthread_mutex_lock(&lock);
    if (descriptors[fd].queue) queue_forget(fd);
    while (ON(CLOSE) && descriptors[fd].notes) {
        descriptors[fd].notes->added[READ] = descriptors[fd].notes->added[WRITE] = false;
        note_commit(&descriptors[fd].notes, fd);
    }
    if (listeners[descriptors[fd].port] == fd + 1) listeners[descriptors[fd].port] = 0;
    descriptors[fd].known = descriptors[fd].end_read = false;
    pthread_mutex_unlock(&lock);
    errno = error;
}

int
close(int fd)
{
    before_close(fd);
    return real_close(fd);
}

int
fclose(FILE *stream)
{
    before_close(fileno(stream));
    return real_fclose(stream);
}

int
dup2(int from, int to)
{
    if (from != to && real_fcntl(from, F_GETFD) >= 0) before_close(to);
    return real_dup2(from, to);
}

int
dup3(int from, int to, int flags)
{
    if (from != to && real_fcntl(from, F_GETFD) >= 0) before_close(to);
    return real_dup3(from, to, flags);
}

int
fcntl(int fd, int command, ...)
{
    va_list arguments;

    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

#ifdef F_GETPATH
    if (command == F_GETPATH) {
        char link[32];

        (void)snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
        ssize_t length = readlink(link, argument, MAXPATHLEN - 1);
        if (length <= 0 || *(char *)argument != '/') return fail(EBADF);

        ((char *)argument)[length] = '\0';
        return 0;
    }
#endif

    int result = real_fcntl(fd, command, argument);
    if (result >= 0 && (command == F_DUPFD || command == F_DUPFD_CLOEXEC) && descriptors[fd].known && getpid() == process) {
        pthread_mutex_lock(&lock);
        remember(result);
        descriptors[result].queue = descriptors[fd].queue;
        pthread_mutex_unlock(&lock);
    }
    return result;
}

ssize_t
read(int fd, void *buffer, size_t size)
{
    ssize_t result = real_read(fd, buffer, size);

    if (result > 0 && descriptors[fd].end_read) descriptors[fd].end_read = false;
    if (result == 0 && size && ON(FIFO) && kind_of(fd) == NAMED_FIFO) descriptors[fd].known = descriptors[fd].end_read = true;
    return result;
}

/* On Linux, this is how the scheduler probes one descriptor. */
int
poll(struct pollfd *states, nfds_t count, int timeout)
{
    int result = real_poll(states, count, timeout);

    if (result != 1 || count != 1 || timeout || states->revents != POLLHUP || !descriptors[states->fd].end_read) return result;

    states->revents = 0;
    return 0;
}

static ssize_t
after_write(int fd, ssize_t result)
{
    struct stat status;

    if (result < 0 && errno == EPIPE && ON(PROTOTYPE) && fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode)) errno = EPROTOTYPE;
    return result;
}

ssize_t
write(int fd, const void *buffer, size_t size)
{
    return after_write(fd, real_write(fd, buffer, size));
}

ssize_t
writev(int fd, const struct iovec *iov, int count)
{
    return after_write(fd, real_writev(fd, iov, count));
}

/* 0 if it has none. Both families keep it in the same place. */
static in_port_t
port_of(const struct sockaddr *address, socklen_t size)
{
    bool internet = size >= sizeof(struct sockaddr_in) && (address->sa_family == AF_INET || address->sa_family == AF_INET6);

    return internet ? ((const struct sockaddr_in *)address)->sin_port : 0;
}

int
listen(int fd, int backlog)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof(address);

    if (!ON(BACKLOG)) return real_listen(fd, backlog);
    if (real_listen(fd, backlog < 0 ? LONGEST_BACKLOG : MIN(backlog, LONGEST_BACKLOG)) < 0) return -1;

    in_port_t port = getsockname(fd, (struct sockaddr *)&address, &size) == 0 ? port_of((struct sockaddr *)&address, size) : 0;
    if (!port) return 0;

    pthread_mutex_lock(&lock);
    remember(fd);
    descriptors[fd].port = port;
    listeners[port] = fd + 1;
    pthread_mutex_unlock(&lock);
    return 0;
}

int
connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
    struct tcp_info info;
    socklen_t info_size = sizeof(info);

    pthread_mutex_lock(&lock);
    int listener = listeners[port_of(address.__sockaddr__, size)] - 1;
    /* For a listener, Linux puts the length of its queue in that field. */
    bool full = listener >= 0 && getsockopt(listener, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0 && info.tcpi_unacked >= LONGEST_BACKLOG;
    pthread_mutex_unlock(&lock);

    return full ? fail(ECONNRESET) : real_connect(fd, address, size);
}

int
waitid(idtype_t type, id_t id, siginfo_t *info, int options)
{
    return real_waitid(type, id, info, ON(WAITID) ? options | WSTOPPED : options);
}

static void
before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void
after_fork(void)
{
    pthread_mutex_unlock(&lock);
}

static void
after_fork_in_child(void)
{
    process = getpid();
    for (int fd = 0; fd <= highest && ON(FORK); fd++) {
        if (!descriptors[fd].queue) continue;

        queue_forget(fd);
        real_close(fd);
    }
    after_fork();
}

static void
switches_read(const char *words)
{
    for (size_t length; *(words += strspn(words, " ")); words += length) {
        int i = 0;

        length = strcspn(words, " ");
        while (i < SWITCH_COUNT && (strlen(switches[i].name) != length - 1 || strncmp(switches[i].name, words + 1, length - 1) != 0)) i++;
        if (i == SWITCH_COUNT || !strchr("+-", *words)) unsupported(words);
        switches[i].on = *words == '+';
    }
}

__attribute__((constructor)) static void
initialize(void)
{
    const char *words = getenv("KQUEUE_SWITCHES");

#define RESOLVE(name) real_##name = (__typeof__(name) *)dlsym(RTLD_NEXT, #name);
    REPLACED(RESOLVE)
    process = getpid();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
    if (words) switches_read(words);
}
