# frozen_string_literal: true

require_relative "helper"

# Only a socket that the scheduler has written to before takes the shortcut.
class TestBuiltinSchedulerDirectWrite < BuiltinSchedulerTest
  SIZE = 1_000_000

  # The usual way makes a frozen copy of the string. A write that ends a fiber's turn takes it too.
  def direct?(reader, writer)
    text = +"-"
    10.times.any? do
      before = GC.stat(:total_allocated_objects)
      writer.write(text)
      (GC.stat(:total_allocated_objects) == before).tap { reader.read(1) }
    end
  end

  # A reader, and a writer that takes the shortcut wherever there is one.
  def known_pair
    socket_pair.tap { |pair| assert_equal linux_calls? && Fiber.scheduler.instance_of?(Fiber::BuiltinScheduler), direct?(*pair), "the shortcut" }
  end

  def test_a_write_to_a_socket_copies_no_string
    needs_linux_calls
    assert_equal([true, true, false], scheduled { [socket_pair, tcp_pair, pipe].map { |pair| direct?(*pair) } })
  end

  def test_a_low_water_mark_leaves_other_sockets_alone
    needs_linux_calls
    assert_equal(true, scheduled { socket_pair.first.setsockopt(:SOCKET, :RCVLOWAT, 4) && direct?(*socket_pair) })
  end

  def test_an_override_sees_the_next_write
    seen = scheduled do |scheduler|
      reader, writer = known_pair
      written = []
      scheduler.define_singleton_method(:io_write) { |io, buffer, *rest| (written << buffer.get_string) && super(io, buffer, *rest) }
      writer.write("a")
      [written, reader.read(1)]
    end
    assert_equal [["a"], "a"], seen
  end

  def test_the_rest_of_a_write_is_what_the_string_was
    assert_like_threads([SIZE, "a"]) do
      reader, writer = known_pair
      text = "a" * SIZE
      writing = start { writer.write(text) }
      reader.wait_readable
      text.tr!("a", "b").clear
      GC.start
      bytes = reader.read(SIZE)
      [writing.value, bytes.squeeze]
    end
  end

  def test_a_small_write_does_not_pass_a_waiting_one
    assert_like_threads("ab") do
      reader, writer = known_pair
      first = start { writer.write("a" * SIZE) }
      head = reader.read(SIZE / 10)
      second = start { writer.write("b") }
      (head + reader.read(SIZE + 1 - head.size)).squeeze.tap { [first, second].each(&:value) }
    end
  end

  def test_buffered_bytes_go_first
    assert_like_threads("ab") do
      reader, writer = known_pair
      writer.sync = false
      writer.write("a")
      writer.sync = true
      writer.write("b")
      reader.read(2)
    end
  end

  def test_a_cancelled_write_frees_the_lock
    assert_like_threads([Timeout::Error, "ab"]) do
      reader, writer = known_pair
      cancelled = outcome { Timeout.timeout(0.05) { writer.write("a" * SIZE) } }
      reading = start { reader.read }
      writer.write("b")
      writer.close
      [cancelled, reading.value.squeeze]
    end
  end

  def test_a_closed_peer_is_an_error
    assert_like_threads(Errno::EPIPE) do
      reader, writer = known_pair
      reader.close
      outcome { writer.write("a") }
    end
  end
end
