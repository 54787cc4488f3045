/* File operations that wait for somebody else: locks, FIFOs and lingering closes. */

struct file_lock {
    rb_blocking_function_t *function;
    void *try_argument, *wait_argument;
    int result;
};

static bool
file_lock_try(void *argument)
{
    struct file_lock *lock = argument;

    lock->result = (int)lock->function(lock->try_argument);
    return lock->result >= 0 || !(would_block_p(errno) || errno == EACCES || errno == EINTR);
}

static VALUE
file_lock_block(void *argument)
{
    struct file_lock *lock = argument;

    lock->result = (int)lock->function(lock->wait_argument);
    return lock->result < 0 && errno == EINTR ? (VALUE)-1 : 1;
}

int
rb_builtin_scheduler_io_lock(struct rb_io *io, rb_blocking_function_t *function, void *try_argument, void *wait_argument)
{
    struct scheduler *s = current_scheduler();
    struct file_lock lock = {.function = function, .try_argument = try_argument, .wait_argument = wait_argument};
    struct patience patience = {WAIT_FILE_LOCK, io->self, descriptor_get(s, io->fd), file_lock_try, file_lock_block, &lock};

    offload_until(s, &patience);
    return lock.result;
}

struct fifo_open {
    VALUE path;
    int flags;
    int fd;
    bool opened;
};

bool
rb_builtin_scheduler_fifo_p(const char *path, int flags)
{
    struct stat status;

    if (flags & (O_NONBLOCK | O_EXCL) || (flags & O_ACCMODE) == O_RDWR) return false;
    return stat(path, &status) == 0 && S_ISFIFO(status.st_mode);
}

static VALUE
fifo_open_blocking(void *argument)
{
    struct fifo_open *fifo = argument;

    fifo->fd = rb_cloexec_open(RSTRING_PTR(fifo->path), fifo->flags, 0666);
    return fifo->fd < 0 && errno == EINTR ? (VALUE)-1 : 1;
}

/* A FIFO has no event for "a writer came", only for what it writes. Linux can
 * be asked: tee(2) takes nothing out, and gives 0 only if there is no writer. */
static bool
fifo_has_writer_p(int fd)
{
    bool found = readiness_probe(fd, POLLIN) != 0;
#ifdef __linux__
    int scratch[2];

    if (!found && linux_shortcuts && rb_cloexec_pipe(scratch) == 0) {
        found = tee(fd, scratch[1], 1, SPLICE_F_NONBLOCK) != 0;
        close(scratch[0]);
        close(scratch[1]);
    }
#endif
    return found;
}

/* A reader keeps its descriptor between tries, so that writers can find it. */
static bool
fifo_open_try(void *argument)
{
    struct fifo_open *fifo = argument;

    if (fifo->fd < 0) fifo->fd = rb_cloexec_open(RSTRING_PTR(fifo->path), fifo->flags | O_NONBLOCK, 0666);
    if (fifo->fd < 0) return errno != ENXIO;
    if ((fifo->flags & O_ACCMODE) == O_RDONLY && !fifo_has_writer_p(fifo->fd)) return false;

    fcntl(fifo->fd, F_SETFL, fcntl(fifo->fd, F_GETFL) & ~O_NONBLOCK);
    return true;
}

static VALUE
fifo_open_wait(VALUE argument)
{
    struct scheduler *s = current_scheduler();
    struct fifo_open *fifo = (struct fifo_open *)argument;
    struct offload offload = {.scheduler = s, .kind = WAIT_FIFO, .target = fifo->path};
    struct patience patience = {.kind = WAIT_FIFO, .target = fifo->path, .attempt = fifo_open_try, .argument = fifo};
    ssize_t result;

    if (!offload_system_call(&offload, LANE_WAIT, fifo_open_blocking, fifo, &result)) offload_until(s, &patience);
    fifo->opened = true;
    return Qnil;
}

static VALUE
fifo_open_clean_up(VALUE argument)
{
    const struct fifo_open *fifo = (struct fifo_open *)argument;

    if (!fifo->opened) close_own_descriptor(fifo->fd);
    return Qnil;
}

int
rb_builtin_scheduler_fifo_open(VALUE path, int flags)
{
    struct fifo_open fifo = {.path = rb_str_new_frozen(path), .flags = flags, .fd = -1};

    rb_ensure(fifo_open_wait, (VALUE)&fifo, fifo_open_clean_up, (VALUE)&fifo);
    return fifo.fd;
}

bool
rb_builtin_scheduler_lingers_p(int fd)
{
    struct linger linger;
    socklen_t size = sizeof(linger);

    return getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &size) == 0 && linger.l_onoff && linger.l_linger;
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
    return linger_close_once((void *)fd);
}

static VALUE
linger_wait(VALUE fd)
{
    return (VALUE)offload_work(current_scheduler(), NULL, Qnil, linger_close_once, (void *)fd);
}

/* It is closed even if the job is cancelled before it starts. */
int
rb_builtin_scheduler_linger(int fd)
{
    return (int)rb_ensure(linger_wait, (VALUE)&fd, linger_clean_up, (VALUE)&fd);
}
