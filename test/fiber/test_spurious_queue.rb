# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberSpuriousQueue < Test::Unit::TestCase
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
      Fiber.set_scheduler(@scheduler = kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_queue_waits_only_for_the_time_left
    with_scheduler(SpuriousScheduler) { Fiber.schedule { Thread::Queue.new.pop(timeout: 0.2) } }
    assert_equal 0.2, @scheduler.timeouts[0]
    assert_operator @scheduler.timeouts[1], :<, 0.2
  end

  def test_sized_queue_waits_only_for_the_time_left
    queue = Thread::SizedQueue.new(1) << 1
    with_scheduler(SpuriousScheduler) { Fiber.schedule { queue.push(2, timeout: 0.2) } }
    assert_equal 0.2, @scheduler.timeouts[0]
    assert_operator @scheduler.timeouts[1], :<, 0.2
  end
end
