# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberWakeupPassing < Test::Unit::TestCase
  # Makes its first fiber raise as soon as it has been woken.
  class CancellingScheduler < Scheduler
    def block(...)
      first = @first = @first.nil?
      super
      raise "cancelled" if first
    end

    def kernel_sleep(duration = nil) = block(:sleep, duration)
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

  def assert_wakeup_passed_on(wait, wake, prepare = -> {})
    seen = []
    with_scheduler(CancellingScheduler) do
      prepare.call
      2.times do
        Fiber.schedule do
          wait.call
          seen << :served
        rescue RuntimeError
          seen << :cancelled
        end
      end
      wake.call
    end
    assert_equal %i[cancelled served], seen
  end

  def test_queue_passes_wakeup_on
    queue = Thread::Queue.new
    assert_wakeup_passed_on(-> { queue.pop }, -> { queue << 1 })
  end

  def test_sized_queue_passes_wakeup_on
    queue = Thread::SizedQueue.new(1) << 1
    assert_wakeup_passed_on(-> { queue << 2 }, -> { queue.pop })
  end

  def test_mutex_passes_wakeup_on
    mutex = Thread::Mutex.new
    assert_wakeup_passed_on(-> { mutex.synchronize { nil } }, -> { mutex.unlock }, -> { mutex.lock })
  end

  def test_condition_variable_passes_wakeup_on
    mutex = Thread::Mutex.new
    condition = Thread::ConditionVariable.new
    assert_wakeup_passed_on(-> { mutex.synchronize { condition.wait(mutex) } }, -> { condition.signal })
  end
end
