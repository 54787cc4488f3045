/* Moving bytes to and from an IO::Buffer.
 *
 * A wait keeps a pointer to the bytes, so they must stay where they are. Our lock
 * ensures that only for a buffer that owns its memory. A slice's parent can still
 * be freed, and somebody else's lock may end, so those go through a copy.
 */

struct buffer_transfer {
    struct rb_io *io;
    int direction;
    const rb_off_t *from;
    size_t length;
    VALUE copied; /* the buffer, if `bytes` is a copy */
    size_t offset;
    char *bytes;
    size_t size, moved;
};

/* What there is from `offset` on. Raises if the buffer is no longer valid. */
static char *
buffer_bytes(VALUE buffer, int direction, size_t length, size_t offset, size_t *size)
{
    void *base;

    if (direction == POLLIN) {
        rb_io_buffer_get_bytes_for_writing(buffer, &base, size);
    }
    else {
        rb_io_buffer_get_bytes_for_reading(buffer, (const void **)&base, size);
    }

    if (offset > *size || length > *size - offset) rb_raise(rb_eArgError, "Specified offset+length is bigger than the buffer size!");
    *size -= offset;
    return (char *)base + offset;
}

/* Done after each read, since the next wait may raise. */
static void
buffer_copy_back(const struct buffer_transfer *transfer, size_t count)
{
    size_t size;

    memcpy(buffer_bytes(transfer->copied, POLLIN, count, transfer->offset + transfer->moved, &size), transfer->bytes + transfer->moved, count);
}

/* As in a thread, an error is reported even if some bytes have moved. */
static VALUE
buffer_move(VALUE argument)
{
    struct buffer_transfer *transfer = (struct buffer_transfer *)argument;
    int flags = TRANSFER_FROM_HOOK | RB_FIBER_SCHEDULER_IO_WHOLE | (transfer->length ? 0 : RB_FIBER_SCHEDULER_IO_ONCE);

    while (transfer->moved < transfer->size) {
        rb_off_t position = transfer->from ? *transfer->from + (rb_off_t)transfer->moved : 0;
        ssize_t result = transfer_bytes(transfer->io, transfer->direction, transfer->bytes + transfer->moved, transfer->size - transfer->moved,
                                        transfer->from ? &position : NULL, flags, transfer->copied);

        if (result < 0) return rb_fiber_scheduler_io_result(result, errno);
        if (result && transfer->copied && transfer->direction == POLLIN) buffer_copy_back(transfer, result);
        transfer->moved += result;
        if (!result || transfer->moved >= transfer->length) break;
    }
    return SIZET2NUM(transfer->moved);
}

static VALUE
buffer_unlock(VALUE buffer)
{
    rb_io_buffer_try_unlock(buffer);
    return Qnil;
}

static VALUE
buffer_move_by_copy(struct buffer_transfer *transfer, VALUE buffer)
{
    VALUE storage;
    char *copy = ALLOCV(storage, transfer->size);
    size_t size;

    if (transfer->direction == POLLOUT && transfer->size) memcpy(copy, buffer_bytes(buffer, POLLOUT, transfer->size, transfer->offset, &size), transfer->size);
    transfer->bytes = copy;
    transfer->copied = buffer;

    VALUE result = buffer_move((VALUE)transfer);
    ALLOCV_END(storage);
    return result;
}

static VALUE
buffer_transfer(VALUE io, VALUE buffer, const rb_off_t *from, size_t length, size_t offset, int direction)
{
    struct buffer_transfer transfer = {.direction = direction, .from = from, .length = length, .offset = offset};
    void *base;
    size_t size;

    io = rb_io_get_io(io);
    RB_IO_POINTER(io, transfer.io);
    transfer.bytes = buffer_bytes(buffer, direction, length, offset, &transfer.size);

    int flags = rb_io_buffer_get_bytes(buffer, &base, &size);
    VALUE result = flags & (RB_IO_BUFFER_INTERNAL | RB_IO_BUFFER_MAPPED) && !(flags & RB_IO_BUFFER_LOCKED)
        ? rb_ensure(buffer_move, (VALUE)&transfer, buffer_unlock, rb_io_buffer_lock(buffer))
        : buffer_move_by_copy(&transfer, buffer);
    RB_GC_GUARD(io);
    return result;
}

static VALUE
buffer_io_buffer(VALUE front, VALUE io, int direction, VALUE buffer, const rb_off_t *from, size_t length, size_t offset)
{
    VALUE result = transfer_call_override(current_scheduler(), direction, io, buffer, from, length, offset);

    return UNDEF_P(result) ? buffer_transfer(io, buffer, from, length, offset, direction) : result;
}

static void
Init_scheduler_buffer(void)
{
    scheduler_hooks()->io_buffer = buffer_io_buffer;
}
