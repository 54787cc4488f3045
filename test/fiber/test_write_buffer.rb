# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberWriteBuffer < Test::Unit::TestCase
  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_buffered_bytes_go_out_once_with_several_arguments
    IO.pipe do |reader, writer|
      size = 200_000
      received = nil
      writer.sync = false
      writer.write("<>")
      writer.sync = true
      with_scheduler(IOBufferScheduler) do
        %w[a b].each { |letter| Fiber.schedule { writer.write(letter * size, "\n") } }
        Fiber.schedule { received = reader.read((size * 2) + 4) }
      end
      assert_equal ["<>a\nb\n", size], [received.squeeze, received.count("a")]
    end
  end

  def test_two_writers_that_wait_do_not_both_send_the_buffer
    IO.pipe do |reader, writer|
      size = 200_000
      filled = 0
      received = nil
      while (count = writer.write_nonblock("." * 4096, exception: false)) != :wait_writable
        filled += count
      end
      writer.sync = false
      writer.write("<>")
      writer.sync = true
      with_scheduler(IOBufferScheduler) do
        %w[a b].each { |letter| Fiber.schedule { writer.write(letter * size, "\n") } }
        Fiber.schedule { received = reader.read(filled + (size * 2) + 4) }
      end
      assert_equal [".<>a\nb\n", size], [received.squeeze, received.count("a")]
    end
  end
end
