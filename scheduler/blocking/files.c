/* File operations that wait for somebody else: locks, FIFOs, syncs and lingering closes. */

int
rb_builtin_scheduler_io_lock(struct rb_io *io, rb_blocking_function_t *function, void *try_argument, void *wait_argument)
{
    struct scheduler *s = current_scheduler();
    struct offload offload = {.scheduler = s, .activity = "file_lock", .target = io->self};
    ssize_t result = (int)call_in_place(function, try_argument);

    while (result < 0 && (would_block_p(errno) || errno == EACCES || errno == EINTR)) {
        rb_io_check_closed(io);
        if (!descriptor_offload(&offload, descriptor_get(s, io->fd), NULL, function, wait_argument, &result)) offload_refuse(errno);
        if (errno != EINTR) break;
    }
    return (int)result;
}

/* fsync and fdatasync. IO#close does not wait for this job, since closing does it no harm. */
VALUE
rb_builtin_scheduler_io_sync(struct rb_io *io, rb_blocking_function_t *function, void *argument)
{
    struct offload offload = {.scheduler = current_scheduler(), .activity = "offload", .target = io->self};
    ssize_t result = offload_call(&offload, function, argument, true);

    rb_io_check_closed(io);
    return (VALUE)result;
}

struct file_open {
    const char *path;
    int flags;
    mode_t mode;
    mode_t type; /* S_IFIFO and so on; 0 if it was not asked */
};

static VALUE
file_open_blocking(void *argument)
{
    const struct file_open *file = argument;

    return (VALUE)(ssize_t)rb_cloexec_open(file->path, file->flags, file->mode);
}

/* Opening one end of a FIFO waits for the other (fifo(7)). */
static VALUE
file_open_unless_fifo(void *argument)
{
    struct file_open *file = argument;
    struct stat status;

    if (!(file->flags & (O_NONBLOCK | O_EXCL)) && (file->flags & O_ACCMODE) != O_RDWR && stat(file->path, &status) == 0) {
        file->type = status.st_mode & S_IFMT;
    }
    return file->type == S_IFIFO ? (VALUE)-1 : file_open_blocking(file);
}

/* `io`, if any, is about to get the descriptor. It is told if that is a regular file, which saves an fstat. */
int
rb_builtin_scheduler_open(VALUE path, int flags, mode_t mode, struct rb_io *io)
{
    rb_thread_check_ints();
    path = rb_str_new_frozen(path);

    struct file_open file = {StringValueCStr(path), flags, mode};
    int fd = (int)call_in_place(file_open_unless_fifo, &file);

    if (file.type == S_IFIFO) {
        struct offload offload = {.scheduler = current_scheduler(), .activity = "fifo", .target = path};

        fd = (int)(offload.scheduler ? offload_call(&offload, file_open_blocking, &file, false) : (ssize_t)call_in_place(file_open_blocking, &file));
    }
    if (io && fd >= 0 && file.type == S_IFREG) io->scheduling.file_kind = FILE_DISK;
    RB_GC_GUARD(path);
    return fd;
}

static VALUE
linger_close_once(void *argument)
{
    int *fd = argument;
    int result = *fd < 0 ? 0 : close(*fd);

    *fd = -1;
    return (VALUE)result;
}

static VALUE
linger_clean_up(VALUE fd)
{
    return *(int *)fd < 0 ? Qnil : call_in_place(linger_close_once, (void *)fd);
}

static VALUE
linger_wait(VALUE fd)
{
    struct offload offload = {.scheduler = current_scheduler(), .activity = "offload", .target = Qnil};

    return (VALUE)offload_call(&offload, linger_close_once, (void *)fd, true);
}

/* If SO_LINGER would make closing `fd` wait, closes it in a worker and returns true. It is
 * closed even if the job is cancelled. What was opened by a path is no socket, and is not asked. */
bool
rb_builtin_scheduler_linger(struct rb_io *io, int fd, int *result)
{
    struct linger linger;
    socklen_t size = sizeof(linger);

    if (!(io->mode & FMODE_DUPLEX) && RB_TYPE_P(io->pathv, T_STRING)) return false;
    if (getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &size) < 0 || !linger.l_onoff || !linger.l_linger) return false;

    *result = (int)rb_ensure(linger_wait, (VALUE)&fd, linger_clean_up, (VALUE)&fd);
    return true;
}
