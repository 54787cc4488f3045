#ifndef SCHEDULER_IO_H
#define SCHEDULER_IO_H
/* Descriptors, and the calls on them that may have to wait. */

#include "scheduler/core/core.h"

#define ALL_EVENTS (POLLIN | POLLOUT | POLLPRI)

/* What we know of a descriptor number. It outlives the files that have it. */
struct descriptor {
    int fd;
    int watched;  /* what the backend watches; may exceed what is waited for */
    uint32_t tag; /* tells events from those of an earlier registration */
    unsigned int close_count;
    size_t owner; /* the serial of the IO that registered it, or 0 */
    struct ccan_list_head watches;
    struct ccan_list_head readers, writers; /* of struct waiter */
    struct ccan_list_head jobs;             /* of struct descriptor_use */
    int unreported_error; /* io/transfer.c */
    size_t selected_by;   /* io/select.c */

    /* The latest event that came with an old tag, and in how many polls. */
    uint32_t stale_tag;
    unsigned int stale_count;
    size_t stale_poll;
};

struct io_layer {
    rb_darray(struct descriptor *) descriptors; /* by number */
};

/* An IO keeps this as `scheduling.file_kind`. */
enum file_kind {
    FILE_UNKNOWN,
    FILE_SOCKET,       /* takes MSG_DONTWAIT */
    FILE_TUNED_SOCKET, /* so it does, but in blocking mode that would defeat its options */
    FILE_PIPE,         /* takes RWF_NOWAIT */
    FILE_STREAM,       /* takes neither: terminals and named FIFOs */
    FILE_DISK,         /* RWF_NOWAIT tells whether a read is cached */
    FILE_OPAQUE_DISK,  /* nothing does: tmpfs, /proc, and all files outside Linux */
};

/* io/operation.c */
/* A call on a descriptor, which operation_perform tries until it does not have to wait. */
struct operation {
    struct scheduler *scheduler;
    struct rb_io *io;
    int direction; /* POLLIN or POLLOUT; 0 for connect(2), which nothing announces */
    ssize_t (*attempt)(struct operation *); /* fails with EAGAIN rather than block the thread */
    void *argument;
    const char *timeout_message;
    bool once;              /* fail with EAGAIN rather than wait */
    bool unordered;         /* needs no place in line */
    bool unannounced;       /* the descriptor may be ready although the call cannot be made */
    bool fills_read_buffer;

    struct descriptor *descriptor;
    unsigned int close_count;
    rb_hrtime_t deadline;
    bool has_deadline;
    struct ccan_list_head *line;
    struct waiter waiter;
};

#endif /* SCHEDULER_IO_H */
