/* IO.copy_stream between two descriptors. */

#define COPY_BUFFER_SIZE ((size_t)64 * 1024)

struct copy {
    struct rb_io *source, *destination;
    rb_off_t length, from, *total;
    char *buffer;
    size_t unwritten;
    rb_off_t file_size; /* 0 unless the source is a regular file */
};

static size_t
copy_step_size(const struct copy *copy, size_t limit)
{
    return copy->length < 0 || copy->length > (rb_off_t)limit ? limit : (size_t)copy->length;
}

static rb_off_t
copy_position(const struct copy *copy)
{
    return copy->from < 0 ? lseek(copy->source->fd, 0, SEEK_CUR) : copy->from;
}

/* A file is copied only up to its present end, since this very copy may make it grow.
 * One that claims to be empty, as those in /proc do, is read until end of file. */
static void
copy_measure(struct copy *copy)
{
    struct stat status;

    if (!file_status_of(copy->source->fd, &status) || !S_ISREG(status.st_mode) || !status.st_size) return;

    rb_off_t position = copy->length < 0 ? copy_position(copy) : -1;
    copy->file_size = status.st_size;
    if (position >= 0) copy->length = position < status.st_size ? status.st_size - position : 0;
}

static void
copy_note_read(struct copy *copy, ssize_t count)
{
    if (copy->length > 0) copy->length -= count;
    if (copy->from >= 0) copy->from += count;
}

#ifdef __linux__
#include <sys/sendfile.h>

/* For less than this, the calls that it takes cost more than the copying saved. */
#define KERNEL_COPY_FROM ((rb_off_t)256 * 1024)
#define KERNEL_COPY_STEP ((size_t)1024 * 1024)

struct kernel_copy {
    const struct copy *copy;
    int source, destination;
    const char *name; /* of the last call */
    size_t size;      /* of the next step */
    bool between_files;
};

static bool
kernel_copy_refused_p(int error)
{
    return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP;
}

static VALUE
kernel_copy_call(void *argument)
{
    struct kernel_copy *call = argument;
    rb_off_t position = call->copy->from, *from = position < 0 ? NULL : &position;

#ifdef HAVE_COPY_FILE_RANGE
    if (call->between_files) {
        ssize_t count = copy_file_range(call->source, from, call->destination, NULL, call->size, 0);

        call->name = "copy_file_range";
        if (count >= 0 || !(kernel_copy_refused_p(errno) || errno == EXDEV || errno == EPERM || errno == EBADF)) return (VALUE)count;
    }
#endif
    call->name = "sendfile";
    return (VALUE)sendfile(call->destination, call->source, from, call->size);
}

/* sendfile(2) cannot be told not to wait for the disk. But files are read and
 * evicted in order, so a short step whose two ends are cached will hardly have to. */
static bool
kernel_copy_cached_p(const struct kernel_copy *call)
{
    rb_off_t first = copy_position(call->copy), size = call->copy->file_size;
    if (first < 0 || first >= size) return first >= 0;

    rb_off_t ends[] = {first, (size - first < (rb_off_t)call->size ? size : first + (rb_off_t)call->size) - 1};
    char byte;
    struct iovec probe = {.iov_base = &byte, .iov_len = 1};

    for (int i = 0; i < numberof(ends); i++) {
        if (transfer_fd_without_waiting(call->source, POLLIN, &probe, 1, &ends[i]) <= 0) return false;
    }
    return true;
}

static ssize_t
kernel_copy_attempt(struct operation *op)
{
    struct kernel_copy *call = op->argument;
    struct rb_io *source = call->copy->source;

    rb_io_check_closed(source);
    call->source = source->fd;
    call->destination = op->descriptor->fd;
    call->size = copy_step_size(call->copy, call->between_files ? LARGE_TRANSFER : KERNEL_COPY_STEP);

    if (!call->between_files) {
        if (blocking_mode_p(call->destination)) return 0; /* left to the caller's loop */
        if (kernel_copy_cached_p(call)) return (ssize_t)kernel_copy_call(call);
    }

    struct offload offload = {.scheduler = op->scheduler, .activity = "io", .target = op->io->self};
    ssize_t result;

    return descriptor_offload(&offload, op->descriptor, descriptor_get(op->scheduler, source->fd), kernel_copy_call, call, &result) ? result : 0;
}

/* Has the kernel copy as much of a large file as it can. Returns NULL, or the
 * name of the call that failed. */
static const char *
copy_in_kernel(struct copy *copy)
{
    struct scheduler *s = current_scheduler();

    if (!ruby_backend_linux_calls || copy->file_size < KERNEL_COPY_FROM || copy->length < KERNEL_COPY_FROM) return NULL;
    if (override_applies_p(s, transfer_hook(POLLIN, copy->from < 0 ? NULL : &copy->from)) || override_applies_p(s, HOOK_IO_WRITE)) return NULL;

    /* Not to a pipe: on some kernels, sendfile(2) waits for one even with O_NONBLOCK. */
    enum file_kind kind = file_kind_of(copy->destination);
    if (kind != FILE_SOCKET && kind != FILE_DISK) return NULL;

    struct kernel_copy call = {.copy = copy, .between_files = kind == FILE_DISK};
    while (copy->length > 0) {
        struct operation op = {
            .scheduler = current_scheduler(),
            .io = copy->destination,
            .direction = POLLOUT,
            .attempt = kernel_copy_attempt,
            .argument = &call,
            .timeout_message = "Blocking operation timed out!",
        };
        ssize_t count = operation_perform(&op);

        if (count <= 0) return count == 0 || kernel_copy_refused_p(errno) ? NULL : call.name;
        copy_note_read(copy, count);
        *copy->total += count;
    }
    return NULL;
}
#else
# define copy_in_kernel(copy) NULL
#endif

static VALUE
copy_run(VALUE argument)
{
    struct copy *copy = (struct copy *)argument;

    copy_measure(copy);

    const char *failed = copy_in_kernel(copy);
    if (failed) return (VALUE)failed;

    while (copy->length != 0) {
        size_t size = copy_step_size(copy, COPY_BUFFER_SIZE);
        ssize_t count = transfer_bytes(copy->source, POLLIN, copy->buffer, size, copy->from < 0 ? NULL : &copy->from, 0, Qfalse);

        if (count < 0) return (VALUE)(copy->from < 0 ? "read" : "pread");
        if (count == 0) break;
        copy_note_read(copy, count);

        for (copy->unwritten = count; copy->unwritten;) {
            struct iovec rest = {.iov_base = copy->buffer + count - copy->unwritten, .iov_len = copy->unwritten};
            ssize_t written = transfer_some(copy->destination, POLLOUT, &rest, 1, NULL, 0, Qfalse);

            if (written < 0) return (VALUE)"write";
            copy->unwritten -= written;
            *copy->total += written;
        }
    }
    return 0;
}

/* As after sendfile(2), a file is left just past the last byte that was sent. */
static VALUE
copy_give_back(VALUE argument)
{
    const struct copy *copy = (struct copy *)argument;
    int error = errno;

    if (copy->unwritten && copy->from < 0) lseek(copy->source->fd, -(rb_off_t)copy->unwritten, SEEK_CUR);
    errno = error;
    return Qnil;
}

/* A negative `length` or `from` means none. Adds to `total` as it goes, and
 * returns NULL, or the name of the call that failed with errno. */
const char *
rb_builtin_scheduler_copy_stream(struct rb_io *source, struct rb_io *destination, rb_off_t length, rb_off_t from, rb_off_t *total)
{
    VALUE storage;
    struct copy copy = {source, destination, length, from, total, rb_alloc_tmp_buffer(&storage, COPY_BUFFER_SIZE)};
    const char *failed = (const char *)rb_ensure(copy_run, (VALUE)&copy, copy_give_back, (VALUE)&copy);

    int error = errno;
    rb_free_tmp_buffer(&storage);
    errno = error;
    return failed;
}
