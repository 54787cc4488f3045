# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberWakeup < Test::Unit::TestCase
  # Makes its first fiber raise as soon as it has been woken.
  class CancellingScheduler < Scheduler
    def block(...)
      first = @first = @first.nil?
      super
      raise "cancelled" if first
    end

    def kernel_sleep(duration = nil) = block(:sleep, duration)
  end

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

  def test_thread_value_survives_a_spurious_wakeup
    value = nil
    with_scheduler(SpuriousScheduler) { Fiber.schedule { value = Thread.new { sleep(0.01) && :done }.value } }
    assert_equal :done, value
  end

  def test_queue_waits_only_for_the_time_left
    with_scheduler(SpuriousScheduler) { Fiber.schedule { Thread::Queue.new.pop(timeout: 0.2) } }
    assert_equal 0.2, @scheduler.timeouts[0]
    assert_operator @scheduler.timeouts[1], :<, 0.2
  end

  def test_unblock_is_not_cut_short_by_the_wakers_own_interrupt
    IO.pipe do |reader, _writer|
      thread = Thread.new { assert_raise(IOError) { reader.read(1) } }
      Thread.pass until thread.stop?
      with_scheduler(Class.new(Scheduler) { def unblock(...) = 2.times { nil } && super }) { Fiber.schedule { reader.close } }
      thread.join
    end
  end

  def test_second_deadlock_is_reported
    assert_in_out_err([], <<~RUBY, %w[fatal fatal])
      2.times do
        Thread::Queue.new.pop
      rescue Exception => error
        puts error.class
      end
    RUBY
  end
end
