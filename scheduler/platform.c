/* Small things that the backends and the rest share. */

/* Whether to use calls that only Linux has. RUBY_BUILTIN_SCHEDULER_PORTABLE
 * turns them off, so that the other systems' paths can be tested on Linux. */
static bool linux_shortcuts;

static void
platform_initialize(void)
{
#ifdef __linux__
    linux_shortcuts = !getenv("RUBY_BUILTIN_SCHEDULER_PORTABLE");
#endif
}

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

/* Keeps a new descriptor (or -1) of ours clear of a closed stdin, stdout or stderr. */
static int
adopt_descriptor(int fd)
{
    if (0 <= fd && fd <= STDERR_FILENO) {
        int moved = rb_cloexec_dup(fd);

        close(fd);
        fd = moved;
    }
    if (fd >= 0) rb_update_max_fd(fd);
    return fd;
}

/* Accepts -1 and keeps errno, for use on the way out of a failure. */
static void
close_own_descriptor(int fd)
{
    int error = errno;

    if (fd >= 0) close(fd);
    errno = error;
}
