# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberUnblockInterrupt < Test::Unit::TestCase
  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_unblock_is_not_cut_short_by_the_wakers_own_interrupt
    IO.pipe do |reader, _writer|
      thread = Thread.new { assert_raise(IOError) { reader.read(1) } }
      Thread.pass until thread.stop?
      with_scheduler(Class.new(Scheduler) { def unblock(...) = 2.times { nil } && super }) { Fiber.schedule { reader.close } }
      thread.join
    end
  end
end
