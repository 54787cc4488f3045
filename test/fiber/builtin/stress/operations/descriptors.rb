# frozen_string_literal: true

require "io/nonblock"
require "socket"

class Stress
  errands transfer: 20, write_whole: 1, close_a_pipe: 100
  outings pass_on_a_byte: 20
  contests send_bytes: 200, receive_bytes: 200, watch: 100, read_a_doomed_pipe: 100

  setup do
    @nonblocking = [IO.pipe, UNIXSocket.pair]
    @streams = @nonblocking + [IO.pipe, UNIXSocket.pair].each { |pair| pair.each { _1.nonblock = false } }
    @doomed = [IO.pipe]
  end

  audit do
    @streams.each do |reader, _|
      book :read, reader.readpartial(65_536).size while reader.wait_readable(0)
    end
    check balanced?(:written, :read), "bytes were lost or doubled"
    check (@streams - @nonblocking).flatten.none?(&:nonblock?), "a descriptor lost its blocking mode"
  end

  private

  # A write of up to PIPE_BUF is whole or nothing. A longer one in blocking mode may be cancelled halfway.
  def send_bytes
    stream = pick(@streams)
    book :written, stream.last.syswrite("x" * @random.rand(1..pick([10, @nonblocking.include?(stream) ? 9000 : 512])))
  end

  # A cancelled readpartial may drop a socket's bytes if another is in line behind it, as in a thread.
  def receive_bytes
    reader = pick(@streams).first
    book :read, reader.public_send(reader.is_a?(BasicSocket) ? :recv : :readpartial, @random.rand(1..5000)).size
  end

  def watch = toss ? IO.select(@streams.map(&:first), nil, nil, moment) : pick(@streams).first.wait_readable
  def close_a_pipe = shielded { (@doomed << IO.pipe).shift.each(&:close) }

  def read_a_doomed_pipe
    check @doomed.first.first.read(1).nil?, "read a byte that nobody wrote"
  rescue IOError
    nil
  end

  def new_stream = (toss ? IO.pipe : UNIXSocket.pair).each { _1.nonblock = toss }

  def transfer
    data = @random.bytes(pick([1, 100, 5000, 300_000]))
    shielded do
      reader, writer = new_stream
      elsewhere { deliver(writer, data) }
      check at_waits { reader.binmode.read } == data, "a stream changed its bytes"
    ensure
      reader&.close
    end
  end

  def deliver(writer, data)
    writer.write(data)
  rescue Errno::EPIPE, Errno::ECONNRESET, Errno::ENOTCONN # the reader was cancelled
    nil
  ensure
    writer.close
  end

  # The first reader is killed as its byte arrives. The second must still be woken.
  def pass_on_a_byte
    shielded do
      reader, writer = stream = new_stream
      readers = Array.new(2) { Fiber.schedule { at_waits { reader.sysread(1) } } }
      writer.write("..")
      readers.first.kill
      readers.each(&:join)
      stream.each(&:close)
    end
  end

  def write_whole
    shielded do
      reader, writer = stream = new_stream
      writers = %w[a b c].map { |letter| elsewhere { writer.write(letter * 300_000) } }
      check reader.read(900_000).squeeze.size == 3, "two writes were interleaved"
      writers.each(&:pop)
      stream.each(&:close)
    end
  end
end
