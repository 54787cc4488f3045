# frozen_string_literal: true

require_relative "helper"

# Only a socket that the scheduler has waited for is written to without the lock.
class TestBuiltinSchedulerDirectWrite < BuiltinSchedulerTest
  SIZE = 1_000_000

  def known_pair
    socket_pair.each { |socket| socket.write("-") && socket.wait_readable(0.001) }.each { |socket| socket.read(1) }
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
