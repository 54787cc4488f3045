# frozen_string_literal: true

require "test/unit"
require "tempfile"
require_relative "scheduler"

class TestFiberIOContention < Test::Unit::TestCase
  def with_scheduler(kind = Scheduler)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_pwrite_calls_its_hook_with_the_gvl
    status = nil
    scheduler = Class.new(Scheduler)
    scheduler.define_method(:io_pwrite) do |_io, buffer, *|
      status = Thread.current.status
      buffer.size
    end
    Tempfile.create { |file| with_scheduler(scheduler) { Fiber.schedule { file.pwrite("x", 0) } } }
    assert_equal "run", status
  end

  def test_blocking_fiber_closes_while_a_thread_reads
    IO.pipe do |reader, _writer|
      thread = Thread.new { assert_raise(IOError) { reader.read(1) } }
      Thread.pass until thread.stop?
      with_scheduler { reader.close }
      thread.join
    end
  end

  def test_waiting_reader_keeps_what_another_has_buffered
    IO.pipe do |reader, writer|
      lines = []
      with_scheduler(IOBufferScheduler) do
        Fiber.schedule { lines << reader.gets }
        writer.write("a\nb\n")
        lines << reader.gets
        writer.write("c\n")
      end
      assert_equal %W[a\n b\n], lines
    end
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
end
