# frozen_string_literal: true

require_relative "helper"

# A read parks without a try once its descriptor's tries have kept failing, if others are ready.
class TestBuiltinSchedulerSkipTry < BuiltinSchedulerTest
  def setup
    super
    needs_method(Fiber::BuiltinScheduler, :stats)
  end

  def skips = Fiber.scheduler.stats.fetch(:skipped_tries)
  def direct? = Fiber.scheduler.instance_of?(Fiber::BuiltinScheduler)

  # Yields a reader whose next try will be skipped, and its writer, while another strand is ready.
  def after_failures(pair = socket_pair)
    reader, writer = pair
    5.times do
      reading = start { reader.readpartial(1) }
      writer.write("-")
      reading.value
    end
    done = false
    other = start { sleep(0) until done }
    yield reader, writer
  ensure
    done = true
    other&.value
  end

  def assert_skipped(expected = true) # rubocop:disable Style/OptionalBooleanParameter
    return yield unless direct?

    before = skips
    yield.tap { assert_equal expected, skips > before, "the shortcut" }
  end

  def test_bytes_that_had_arrived_are_read
    reads = [->(io) { io.readpartial(9) }, ->(io) { io.read(2) }, :gets.to_proc, ->(io) { io.sysread(9) }, ->(io) { io.recv(9) }]
    assert_like_threads(["a\n"] * 10) do
      reads.product(%i[socket_pair tcp_pair]).map do |read, kind|
        after_failures(send(kind)) { |reader, writer| writer.write("a\n") && assert_skipped { read.call(reader) } }
      end
    end
  end

  def test_the_end_of_the_stream_is_seen
    assert_like_threads([nil, nil]) do
      %i[close close_write].map { |ending| after_failures { |reader, writer| writer.public_send(ending) || assert_skipped { reader.read(1) } } }
    end
  end

  def test_a_reset_is_seen
    assert_like_threads(Errno::ECONNRESET) do
      after_failures(tcp_pair) do |reader, writer|
        writer.setsockopt(Socket::Option.linger(true, 0))
        writer.close
        assert_skipped { outcome { reader.readpartial(1) } }
      end
    end
  end

  def test_no_time_to_wait_still_gets_the_bytes
    assert_like_threads("a") do
      after_failures do |reader, writer|
        writer.write("a")
        reader.timeout = 0
        assert_skipped { reader.readpartial(1) }
      end
    end
  end

  def test_a_later_read_does_not_pass
    assert_equal(%w[a b], scheduled do
      after_failures do |reader, writer|
        writer.write("ab")
        assert_skipped { Array.new(2) { start { reader.readpartial(1) } } }.map(&:value)
      end
    end)
  end

  def test_a_killed_reader_takes_no_byte
    assert_equal("a", scheduled do
      after_failures do |reader, writer|
        writer.write("a")
        assert_skipped { Fiber.schedule { reader.readpartial(1) } }.kill
        reader.readpartial(1)
      end
    end)
  end

  def test_calls_that_must_not_wait_try
    assert_like_threads(%w[a b c]) do
      after_failures do |reader, writer|
        writer.write("abc")
        assert_skipped(false) { [reader.read_nonblock(1), reader.recv(1, Socket::MSG_DONTWAIT), Fiber.blocking { reader.readpartial(1) }] }
      end
    end
  end

  def test_accept_on_a_connection_still_fails
    assert_like_threads(Errno::EINVAL) do
      pair = Socket.pair(:UNIX, :STREAM).each { |socket| @ios << socket }
      after_failures(pair) { |reader, _| assert_skipped(false) { outcome { reader.accept } } }
    end
  end

  def test_the_next_file_behind_the_number_is_tried
    assert_like_threads("a") do
      after_failures do |reader, _|
        other, writer = socket_pair
        writer.write("a")
        assert_skipped(false) { reader.reopen(other).readpartial(1) }
      end
    end
  end

  def test_a_lone_connection_always_tries
    assert_equal(0, scheduled do
      near, far = socket_pair
      start { 50.times { far.write(far.readpartial(1)) } }
      50.times { near.write("a") && near.readpartial(1) }
      skips
    end)
  end

  def test_skipping_ends_when_the_peer_streams
    skipped = scheduled do
      after_failures do |reader, writer|
        writer.write("a" * 200)
        200.times { reader.readpartial(1) }
        skips
      end
    end
    assert_includes 1..40, skipped
  end
end
