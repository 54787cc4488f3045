/* Telling which kind of file an IO has, and so how to call it without blocking.
 *
 * O_NONBLOCK is neither set nor remembered. It belongs to the open file, which
 * other processes may share and change.
 */

static bool
would_block_p(int error)
{
#if EWOULDBLOCK != EAGAIN
    if (error == EWOULDBLOCK) return true;
#endif
    return error == EAGAIN;
}

static bool
blocking_mode_p(int fd)
{
    int flags = fcntl(fd, F_GETFL);

    return flags >= 0 && !(flags & O_NONBLOCK);
}

/* These apply only to a call that may block (socket(7)). */
static bool
socket_option_tunes_p(int level, int option)
{
    return level == SOL_SOCKET && (option == SO_RCVLOWAT || option == SO_RCVTIMEO || option == SO_SNDTIMEO);
}

static bool
socket_low_water_p(int fd)
{
    int low_water;
    socklen_t size = sizeof(low_water);

    return getsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &low_water, &size) == 0 && low_water > 1;
}

static bool
socket_timeout_p(int fd, int option)
{
    struct timeval timeout;
    socklen_t size = sizeof(timeout);

    return getsockopt(fd, SOL_SOCKET, option, &timeout, &size) == 0 && (timeout.tv_sec || timeout.tv_usec);
}

/* Ruby's own sockets start out non-blocking, and setsockopt tells us of later changes. */
static enum file_kind
socket_kind_of(int fd)
{
    if (!blocking_mode_p(fd)) return FILE_SOCKET;
    if (socket_low_water_p(fd)) return FILE_TUNED_SOCKET;
    return socket_timeout_p(fd, SO_RCVTIMEO) || socket_timeout_p(fd, SO_SNDTIMEO) ? FILE_TUNED_SOCKET : FILE_SOCKET;
}

/* How often SO_RCVLOWAT has been set. Any socket may be a duplicate of the one that got it, so each is asked again.
 * It is read plainly: only another Ractor can race with that, and it cannot have the caller's IO. */
static rb_atomic_t low_water_changes;

static inline bool
file_kind_fresh_p(const struct rb_io *io)
{
    return io->scheduling.low_water_changes == low_water_changes;
}

static inline void
file_kind_refresh(struct rb_io *io)
{
    if (LIKELY(file_kind_fresh_p(io)) || io->scheduling.file_kind != FILE_SOCKET) return;

    io->scheduling.low_water_changes = low_water_changes;
    if (socket_low_water_p(io->fd)) io->scheduling.file_kind = FILE_TUNED_SOCKET;
}

struct file_status {
    int fd;
    struct stat status;
};

static VALUE
file_status_get(void *argument)
{
    struct file_status *file = argument;

    return (VALUE)fstat(file->fd, &file->status);
}

/* A network file system may have to ask its server. */
static bool
file_status_of(int fd, struct stat *status)
{
    struct file_status file = {.fd = fd};
    bool known = call_in_place(file_status_get, &file) == 0;

    *status = file.status;
    return known;
}

/* Raises if another thread closes it meanwhile. */
static enum file_kind
file_kind_of(struct rb_io *io)
{
    struct stat status;
    bool known = file_status_of(io->fd, &status);

    rb_io_check_closed(io);
    if (!known) return FILE_STREAM;
    if (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode) || S_ISDIR(status.st_mode)) return FILE_DISK;
    return S_ISSOCK(status.st_mode) ? socket_kind_of(io->fd) : FILE_PIPE;
}
