/* The hooks that move bytes to and from an IO::Buffer. */

struct buffer_transfer {
    struct rb_io *io;
    VALUE buffer;
    int direction;
    const rb_off_t *from;
    size_t length, offset;
};

/* Asked for before each call: if the lock is somebody else's, it may not last. */
static char *
buffer_bytes(const struct buffer_transfer *transfer, size_t *size)
{
    void *base;

    if (transfer->direction == POLLIN) {
        rb_io_buffer_get_bytes_for_writing(transfer->buffer, &base, size);
    }
    else {
        rb_io_buffer_get_bytes_for_reading(transfer->buffer, (const void **)&base, size);
    }

    if (transfer->offset > *size || transfer->length > *size - transfer->offset) {
        rb_raise(rb_eArgError, "Specified offset+length is bigger than the buffer size!");
    }
    *size -= transfer->offset;
    return (char *)base + transfer->offset;
}

static VALUE
buffer_move(VALUE argument)
{
    const struct buffer_transfer *transfer = (struct buffer_transfer *)argument;
    int flags = TRANSFER_FROM_HOOK | RB_BUILTIN_IO_WHOLE | (transfer->length ? 0 : RB_BUILTIN_IO_ONCE);
    size_t total = 0;

    do {
        size_t size;
        char *base = buffer_bytes(transfer, &size);
        rb_off_t position = transfer->from ? *transfer->from + (rb_off_t)total : 0;
        ssize_t result = size ? transfer_bytes(transfer->io, transfer->direction, base + total, size - total, transfer->from ? &position : NULL, flags) : 0;

        /* Bytes that have moved must be reported. The error will come again. */
        if (result < 0 && !total) return rb_fiber_scheduler_io_result(result, errno);
        if (result <= 0) break;
        total += result;
    } while (total < transfer->length);

    return SIZET2NUM(total);
}

static VALUE
buffer_unlock(VALUE buffer)
{
    rb_io_buffer_try_unlock(buffer);
    return Qnil;
}

static VALUE
buffer_transfer(VALUE io, VALUE buffer, const rb_off_t *from, size_t length, size_t offset, int direction)
{
    struct buffer_transfer transfer = {.buffer = buffer, .direction = direction, .from = from, .length = length, .offset = offset};
    void *base;
    size_t size;

    io = rb_io_get_io(io);
    RB_IO_POINTER(io, transfer.io);

    VALUE result = rb_io_buffer_get_bytes(buffer, &base, &size) & RB_IO_BUFFER_LOCKED || !base
        ? buffer_move((VALUE)&transfer)
        : rb_ensure(buffer_move, (VALUE)&transfer, buffer_unlock, rb_io_buffer_lock(buffer));
    RB_GC_GUARD(io);
    return result;
}

static size_t
buffer_size_argument(VALUE value, const char *name)
{
    ssize_t size = NUM2SSIZET(value);

    if (size < 0) rb_raise(rb_eArgError, "%s can't be negative!", name);
    return (size_t)size;
}

static VALUE
buffer_hook(int argc, VALUE *argv, VALUE self, int direction, bool positional)
{
    rb_check_arity(argc, 3 + positional, 4 + positional);

    rb_off_t from = positional ? NUM2OFFT(argv[2]) : 0;
    size_t length = buffer_size_argument(argv[2 + positional], "Length");
    size_t offset = argc == 4 + positional ? buffer_size_argument(argv[3 + positional], "Offset") : 0;

    own_scheduler(self);
    return buffer_transfer(argv[0], argv[1], positional ? &from : NULL, length, offset, direction);
}

/*
 *  call-seq:
 *    io_read(io, buffer, length, offset = 0) -> integer
 *
 *  Reads into +buffer+ from +offset+ on: at least +length+ bytes unless +io+
 *  ends first, and more if there is room. A +length+ of 0 means one attempt.
 *  Returns the number of bytes, or a negated errno.
 */
static VALUE
scheduler_io_read(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLIN, false);
}

/*
 *  call-seq:
 *    io_write(io, buffer, length, offset = 0) -> integer
 *
 *  Writes from +buffer+ as #io_read reads into it.
 */
static VALUE
scheduler_io_write(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLOUT, false);
}

/*
 *  call-seq:
 *    io_pread(io, buffer, from, length, offset = 0) -> integer
 *
 *  Like #io_read, at position +from+ of the file, whose own position stays.
 */
static VALUE
scheduler_io_pread(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLIN, true);
}

/*
 *  call-seq:
 *    io_pwrite(io, buffer, from, length, offset = 0) -> integer
 *
 *  Like #io_write, at position +from+ of the file, whose own position stays.
 */
static VALUE
scheduler_io_pwrite(int argc, VALUE *argv, VALUE self)
{
    return buffer_hook(argc, argv, self, POLLOUT, true);
}

VALUE
rb_builtin_scheduler_io_buffer(VALUE scheduler, VALUE io, VALUE buffer, const rb_off_t *from,
                               size_t length, size_t offset, int direction)
{
    if (hook_overridden_p(own_scheduler(scheduler), transfer_hook(direction, from))) return Qundef;
    return buffer_transfer(io, buffer, from, length, offset, direction);
}
