#ifndef SCHEDULER_IO_PRIVATE_H
#define SCHEDULER_IO_PRIVATE_H
/* What only the files of io/ may see. */

#include "scheduler/io/io.h"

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
    int unreported_error; /* from a partial write, which returned its count; the next write reports it */
    size_t selected_by;   /* the serial of the IO that IO.select was last given for it, or 0 */

    /* The last old tag that an event came with, in how many polls in a row, and the last of those. */
    uint32_t stale_tag;
    unsigned int stale_count;
    size_t stale_poll;
};

struct io_layer {
    rb_darray(struct descriptor *) descriptors; /* by number */
};

struct io_task {
    struct operation *operation; /* the innermost one that is under way, or NULL */
    VALUE closing_io; /* the IO that an override of #io_close is being called for, or false */
};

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
    bool receives;          /* it is a read or a recv, and not an accept */
    bool fills_read_buffer;
    struct plain_call plain; /* zeros if it cannot be one */

    struct descriptor *descriptor;
    unsigned int close_count;
    rb_hrtime_t deadline;
    bool has_deadline;
    struct ccan_list_head *line;
    struct waiter waiter;
};

static struct attachment io_attachment;
static const struct call_server *call_server;

static inline struct io_layer *
io_of(const struct scheduler *s)
{
    return scheduler_state(s, &io_attachment);
}

static inline struct io_task *
io_of_task(const struct task *task)
{
    return task_state(task, &io_attachment);
}

#endif /* SCHEDULER_IO_PRIVATE_H */
