#ifndef SCHEDULER_IO_H
#define SCHEDULER_IO_H
/* Descriptors, and the calls on them that may have to wait. */

#include <sys/socket.h>
#include <sys/uio.h>

#include "scheduler/core/core.h"

#define ALL_EVENTS (POLLIN | POLLOUT | POLLPRI)

/* Copying this much takes about a millisecond, even from the page cache. */
#define LARGE_TRANSFER ((size_t)4 * 1024 * 1024)

/* An IO keeps this as `scheduling.file_kind`. */
enum file_kind {
    FILE_UNKNOWN,
    FILE_SOCKET,       /* takes MSG_DONTWAIT */
    FILE_TUNED_SOCKET, /* in blocking mode, MSG_DONTWAIT would defeat its SO_RCVLOWAT or timeouts */
    FILE_PIPE,         /* takes RWF_NOWAIT */
    FILE_STREAM,       /* takes neither: terminals and named FIFOs */
    FILE_DISK,         /* RWF_NOWAIT tells whether a read is cached */
    FILE_OPAQUE_DISK,  /* nothing tells that: tmpfs, /proc, and all files outside Linux */
};

struct descriptor;

/* An extra may have a read park without trying first. */
struct read_advisor {
    /* Asked only where the backend is sure to report whatever the try would have found. */
    bool (*futile_p)(struct scheduler *, int fd);
    void (*tried)(struct scheduler *, int fd, bool failed);
};

/* A read or write that is one recv(2) or send(2) with no flags, and may wait. */
struct plain_call {
    struct rb_io *io;
    void *base; /* may be the IO's read buffer */
    size_t size;
    bool buffered; /* it is IO's own, and not an IO::Buffer's */
    bool woken; /* it has waited, and this is not its first try */

    /* For the call server. If it sets `made`, the next try returns `result`: a count, or a negated errno. */
    bool seen, made;
    ssize_t result;
};

/* An extra may make such calls in another way. */
struct call_server {
    void (*read)(struct scheduler *, struct plain_call *);
    void (*served)(struct scheduler *, const struct plain_call *); /* the task has gone on after a read that was `made` */
    void (*abandoned)(const struct plain_call *); /* such a read was interrupted instead, and no other is in line */
    bool (*wants_write_p)(const struct scheduler *, int fd, size_t size);
    void (*write)(struct scheduler *, struct plain_call *); /* may park */
    void (*settle)(const struct scheduler *); /* before any other write, and before a close; from any thread */
};

/* descriptor.c */
static inline struct descriptor *descriptor_get(struct scheduler *s, int fd);
static inline bool descriptor_free_to_write_p(const struct scheduler *s, int fd, size_t size);
static bool descriptor_offload(struct offload *offload, struct descriptor *first, struct descriptor *second,
                               rb_blocking_function_t *function, void *argument, ssize_t *result);

/* readiness.c */
static int readiness_wait_io(struct scheduler *s, VALUE io, int events, VALUE timeout);

/* file_kind.c */
static bool would_block_p(int error);

/* operation.c */
static inline void operation_set_advisor(const struct read_advisor *advisor);
static inline struct plain_call *operation_woken_read(const struct task *task);
static inline ssize_t operation_result(ssize_t result);

/* transfer.c */
static inline void transfer_set_server(const struct call_server *server);
static ssize_t transfer_write(struct rb_io *io, const void *base, size_t size);
static ssize_t transfer_fd_without_waiting(int fd, int direction, const struct iovec *iov, int count, const rb_off_t *from);

/* buffer.c */
static VALUE buffer_transfer(VALUE io, VALUE buffer, const rb_off_t *from, size_t length, size_t offset, int direction);

/* close.c */
static inline bool close_under_way_p(const struct task *task);
static void close_from_hook(struct scheduler *s, VALUE io);

#endif /* SCHEDULER_IO_H */
