# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberSpuriousJoin < Test::Unit::TestCase
  # Returns from its first wait for no reason.
  class SpuriousScheduler < Scheduler
    def timeouts = @timeouts ||= []

    def block(_blocker, timeout = nil)
      timeouts << timeout
      super if timeouts.size > 1
    end
  end

  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_thread_value_survives_a_spurious_wakeup
    value = nil
    with_scheduler(SpuriousScheduler) { Fiber.schedule { value = Thread.new { sleep(0.01) && :done }.value } }
    assert_equal :done, value
  end
end
