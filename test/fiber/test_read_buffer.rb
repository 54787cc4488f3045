# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberReadBuffer < Test::Unit::TestCase
  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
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
end
