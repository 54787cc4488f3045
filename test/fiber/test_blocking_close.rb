# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberBlockingClose < Test::Unit::TestCase
  def with_scheduler
    thread = Thread.new do
      Fiber.set_scheduler(Scheduler.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_blocking_fiber_closes_while_a_thread_reads
    IO.pipe do |reader, _writer|
      thread = Thread.new { assert_raise(IOError) { reader.read(1) } }
      Thread.pass until thread.stop?
      with_scheduler { reader.close }
      thread.join
    end
  end
end
