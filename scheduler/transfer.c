/* Reading and writing, in the cheapest way that cannot block each kind of file.
 *
 * O_NONBLOCK is neither set nor remembered. It belongs to the open file, which
 * other processes may share and change.
 */

#include <sys/socket.h>
#include <sys/uio.h>

/* Copying this much takes about a millisecond, even from the page cache. */
#define LARGE_TRANSFER ((size_t)4 * 1024 * 1024)

#if defined(HAVE_PREADV2) && defined(RWF_NOWAIT)
# define USE_RWF_NOWAIT 1
#else
# define USE_RWF_NOWAIT 0
#endif

enum file_kind {
    FILE_UNKNOWN,
    FILE_SOCKET,      /* takes MSG_DONTWAIT */
    FILE_PIPE,        /* takes RWF_NOWAIT */
    FILE_STREAM,      /* takes neither: terminals and named FIFOs */
    FILE_DISK,        /* RWF_NOWAIT tells whether a read is cached */
    FILE_OPAQUE_DISK, /* nothing does: tmpfs, /proc, and all files outside Linux */
};

struct transfer {
    struct operation op;
    const struct iovec *iov;
    int count;
    const rb_off_t *from;
    bool from_hook; /* the hook itself is the caller */
};

static size_t
transfer_size(const struct transfer *transfer)
{
    size_t size = 0;

    for (int i = 0; i < transfer->count; i++) size += transfer->iov[i].iov_len;
    return size;
}

static VALUE
transfer_plainly(void *argument)
{
    const struct transfer *transfer = argument;
    const struct iovec *iov = transfer->iov;
    int fd = transfer->op.descriptor->fd;
    ssize_t result;

    if (transfer->op.direction == POLLIN) {
        return (VALUE)(transfer->from ? pread(fd, iov->iov_base, iov->iov_len, *transfer->from) : read(fd, iov->iov_base, iov->iov_len));
    }
    if (transfer->from) return (VALUE)pwrite(fd, iov->iov_base, iov->iov_len, *transfer->from);

    result = transfer->count == 1 ? write(fd, iov->iov_base, iov->iov_len) : writev(fd, iov, transfer->count);
#ifdef __APPLE__
    if (result < 0 && errno == EPROTOTYPE) errno = EINTR; /* the socket is being torn down; try again */
#endif
    return (VALUE)result;
}

static inline ssize_t
transfer_on_socket(const struct transfer *transfer)
{
    const struct iovec *iov = transfer->iov;
    int fd = transfer->op.descriptor->fd;

    if (transfer->op.direction == POLLIN) return recv(fd, iov->iov_base, iov->iov_len, MSG_DONTWAIT);
    if (transfer->count == 1) return send(fd, iov->iov_base, iov->iov_len, MSG_DONTWAIT);

    struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = transfer->count};
    return sendmsg(fd, &message, MSG_DONTWAIT);
}

/* Fails with EOPNOTSUPP if the file or the kernel cannot do it. */
static ssize_t
transfer_fd_without_waiting(int fd, int direction, const struct iovec *iov, int count, const rb_off_t *from)
{
#if USE_RWF_NOWAIT
    if (linux_shortcuts) {
        ssize_t result = (direction == POLLIN ? preadv2 : pwritev2)(fd, iov, count, from ? *from : -1, RWF_NOWAIT);

        /* Any real error will come again from the plain call. EPIPE would signal twice. */
        if (result >= 0 || errno == EAGAIN || errno == EPIPE) return result;
    }
#endif
    errno = EOPNOTSUPP;
    return -1;
}

static ssize_t
transfer_without_waiting(const struct transfer *transfer)
{
    return transfer_fd_without_waiting(transfer->op.descriptor->fd, transfer->op.direction, transfer->iov, transfer->count, transfer->from);
}

static ssize_t
transfer_on_stream(struct transfer *transfer)
{
    struct operation *op = &transfer->op;
    ssize_t result;

    if (!blocking_mode_p(op->descriptor->fd)) return (ssize_t)transfer_plainly(transfer);
    if (operation_try_in_worker(op, &result)) return result;

    /* A pipe that is ready has room for this much. */
    struct iovec part = transfer->iov[0];
    struct transfer small = *transfer;
    for (int i = 1; !part.iov_len && i < transfer->count; i++) part = transfer->iov[i];
    if (op->direction == POLLOUT && part.iov_len > PIPE_BUF) part.iov_len = PIPE_BUF;
    small.iov = &part;
    small.count = 1;
    return (ssize_t)transfer_plainly(&small);
}

static ssize_t
transfer_on_disk(struct transfer *transfer)
{
    struct operation *op = &transfer->op;
    bool slow = transfer_size(transfer) >= LARGE_TRANSFER;

    if (!slow && op->direction == POLLIN && op->io->scheduling.file_kind == FILE_DISK) {
        ssize_t result = transfer_without_waiting(transfer);

        if (result >= 0) return result;
        slow = errno == EAGAIN;
        if (!slow) op->io->scheduling.file_kind = FILE_OPAQUE_DISK;
    }

    if (slow) return offload_work(op->scheduler, op->descriptor, op->io->self, transfer_plainly, transfer);
    /* It might take a while after all, and other threads need not suffer. */
    return (ssize_t)(rb_thread_alone() ? transfer_plainly(transfer) : rb_io_blocking_region(op->io, transfer_plainly, transfer));
}

static enum file_kind
file_kind_of(int fd)
{
    struct stat status;

    if (fstat(fd, &status) < 0) return FILE_STREAM;
    if (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode) || S_ISDIR(status.st_mode)) return FILE_DISK;
    return S_ISSOCK(status.st_mode) ? FILE_SOCKET : FILE_PIPE;
}

static inline ssize_t
transfer_attempt_natively(struct transfer *transfer)
{
    struct rb_io *io = transfer->op.io;
    ssize_t result;

    /* Its owner may have put a pipe behind the number. */
    if (UNLIKELY(io->mode & FMODE_EXTERNAL) && io->scheduling.file_kind >= FILE_DISK && file_kind_of(io->fd) != FILE_DISK) {
        io->scheduling.file_kind = FILE_UNKNOWN;
    }

    /* Neither a server's sockets, which are duplex, nor a cached file is worth an fstat. */
    if (UNLIKELY(io->scheduling.file_kind == FILE_UNKNOWN)) {
        bool duplex = io->mode & FMODE_DUPLEX;

        if (!duplex && transfer->op.direction == POLLIN && !(transfer->op.flags & RB_BUILTIN_IO_WHOLE) &&
            transfer_size(transfer) < LARGE_TRANSFER && (result = transfer_without_waiting(transfer)) >= 0) {
            return result;
        }
        io->scheduling.file_kind = (int)(duplex ? FILE_SOCKET : file_kind_of(io->fd));
    }

    if (io->scheduling.file_kind == FILE_SOCKET && !transfer->from) {
        /* macOS ignores MSG_DONTWAIT when sending. */
        if (!linux_shortcuts && transfer->op.direction == POLLOUT) return transfer_on_stream(transfer);
        if ((result = transfer_on_socket(transfer)) >= 0 || errno != ENOTSOCK) return result;
        io->scheduling.file_kind = file_kind_of(io->fd);
    }

    if (io->scheduling.file_kind >= FILE_DISK) return transfer_on_disk(transfer);
    if (transfer->from) return (ssize_t)transfer_plainly(transfer); /* ESPIPE, or a device */

    if (io->scheduling.file_kind == FILE_PIPE) {
        if ((result = transfer_without_waiting(transfer)) >= 0 || errno != EOPNOTSUPP) return result;
        io->scheduling.file_kind = FILE_STREAM;
    }
    return transfer_on_stream(transfer);
}

static inline enum hook
transfer_hook(int direction, const rb_off_t *from)
{
    if (direction == POLLIN) return from ? HOOK_IO_PREAD : HOOK_IO_READ;
    return from ? HOOK_IO_PWRITE : HOOK_IO_WRITE;
}

static VALUE
transfer_call_hook(VALUE arguments)
{
    const VALUE *argv = (VALUE *)arguments;
    const struct transfer *transfer = (struct transfer *)argv[0];
    VALUE self = transfer->op.scheduler->self, io = transfer->op.io->self, zero = INT2FIX(0);
    ID hook = hook_ids[transfer_hook(transfer->op.direction, transfer->from)];

    if (transfer->from) return rb_funcall(self, hook, 5, io, argv[1], OFFT2NUM(*transfer->from), zero, zero);
    return rb_funcall(self, hook, 4, io, argv[1], zero, zero);
}

static VALUE
transfer_free_buffer(VALUE buffer)
{
    rb_io_buffer_try_unlock(buffer);
    return rb_io_buffer_free(buffer);
}

static ssize_t
transfer_attempt_by_hook(const struct transfer *transfer)
{
    const struct iovec *iov = transfer->iov;

    while (!iov->iov_len && iov + 1 < transfer->iov + transfer->count) iov++;

    int flags = RB_IO_BUFFER_LOCKED | (transfer->op.direction == POLLOUT ? RB_IO_BUFFER_READONLY : 0);
    VALUE argv[] = {(VALUE)transfer, rb_io_buffer_new(iov->iov_base, iov->iov_len, flags)};
    ssize_t result = rb_fiber_scheduler_io_result_apply(rb_ensure(transfer_call_hook, (VALUE)argv, transfer_free_buffer, argv[1]));

    if (result > (ssize_t)iov->iov_len) rb_raise(rb_eRangeError, "scheduler hook reported more bytes than the buffer holds");
    return result;
}

static ssize_t
transfer_attempt(struct operation *op)
{
    struct transfer *transfer = op->argument;

    if (UNLIKELY(!transfer->from_hook && hook_overridden_p(op->scheduler, transfer_hook(op->direction, transfer->from)))) {
        return transfer_attempt_by_hook(transfer);
    }
    return transfer_attempt_natively(transfer);
}

#define TRANSFER_FROM_HOOK 0x100 /* beside RB_BUILTIN_IO_* */

static inline ssize_t
transfer_some(struct rb_io *io, int direction, const struct iovec *iov, int count, const rb_off_t *from, int flags)
{
    struct transfer transfer = {
        .op = {
            .scheduler = current_scheduler(),
            .io = io,
            .direction = direction,
            .flags = flags,
            .attempt = transfer_attempt,
            .function = transfer_plainly,
            .argument = &transfer,
            .timeout_message = "Blocking operation timed out!",
            .fills_read_buffer = iov->iov_base == io->rbuf.ptr,
            .unordered = from != NULL,
            .may_skip_read = direction == POLLIN,
        },
        .iov = iov,
        .count = count,
        .from = from,
        .from_hook = flags & TRANSFER_FROM_HOOK,
    };

    if (from && *from < 0) { /* preadv2 would take -1 for "no position" */
        errno = EINVAL;
        return -1;
    }
    return operation_perform(&transfer.op);
}

/* Whether the plain system call would not have stopped short. */
static inline bool
transfer_goes_on_p(const struct rb_io *io, int direction, int flags)
{
    if (direction == POLLIN) return flags & RB_BUILTIN_IO_WHOLE && io->scheduling.file_kind == FILE_DISK;
    return !(flags & RB_BUILTIN_IO_ONCE) && io->scheduling.file_kind < FILE_DISK && blocking_mode_p(io->fd);
}

static inline ssize_t
transfer_bytes(struct rb_io *io, int direction, void *base, size_t size, const rb_off_t *from, int flags)
{
    for (size_t total = 0;;) {
        struct iovec rest = {.iov_base = (char *)base + total, .iov_len = size - total};
        rb_off_t position = from ? *from + (rb_off_t)total : 0;
        ssize_t result = transfer_some(io, direction, &rest, 1, from ? &position : NULL, flags);

        if (result <= 0) return total ? (ssize_t)total : result;
        total += result;
        if (total == size || !transfer_goes_on_p(io, direction, flags)) return (ssize_t)total;
    }
}

ssize_t
rb_builtin_scheduler_read(struct rb_io *io, void *base, size_t size, const rb_off_t *from, int flags)
{
    return transfer_bytes(io, POLLIN, base, size, from, flags);
}

ssize_t
rb_builtin_scheduler_write(struct rb_io *io, const void *base, size_t size, const rb_off_t *from, int flags)
{
    return transfer_bytes(io, POLLOUT, (void *)base, size, from, flags);
}

ssize_t
rb_builtin_scheduler_writev(struct rb_io *io, const struct iovec *iov, int count)
{
    return transfer_some(io, POLLOUT, iov, count, NULL, 0);
}

/* Most writes to a socket fit at once. As no other fiber runs in here, IO#write
 * can do without its lock and its copy of the string. Returns 0 if the caller
 * must take the usual way. */
ssize_t
rb_builtin_scheduler_write_at_once(struct rb_io *io, const void *base, size_t size)
{
    struct scheduler *s = current_scheduler();
    const struct descriptor *descriptor = descriptor_find(s, io->fd);

    if (io->scheduling.file_kind != FILE_SOCKET || !linux_shortcuts || size >= LARGE_TRANSFER) return 0;
    if (!(io->mode & FMODE_SYNC) || io->wbuf.len || (!NIL_P(io->write_lock) && RTEST(rb_mutex_locked_p(io->write_lock)))) return 0;
    if (!descriptor || !ccan_list_empty(&descriptor->writers) || hook_overridden_p(s, HOOK_IO_WRITE)) return 0;
    if (wait_due_p(s)) return 0;

    ssize_t result = send(io->fd, base, size, MSG_DONTWAIT);
    if (result >= 0) return result;
    if (would_block_p(errno) || errno == EINTR || errno == ENOTSOCK) return 0;
    return operation_result(result);
}
