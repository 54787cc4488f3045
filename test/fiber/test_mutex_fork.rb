# frozen_string_literal: true

require "test/unit"

class TestFiberMutexFork < Test::Unit::TestCase
  def test_child_does_not_hand_the_lock_to_a_waiter_of_the_parent
    omit "no fork" unless Process.respond_to?(:fork)
    assert_in_out_err(["-r#{__dir__}/scheduler"], <<~RUBY, %w[locked])
      mutex = Thread::Mutex.new.lock
      started = Thread::Queue.new
      Thread.new do
        Fiber.set_scheduler(Scheduler.new)
        Fiber.schedule { mutex.synchronize {} }
        started << true
      end
      started.pop
      Process.wait(fork do
        thread = Thread.new { mutex.synchronize { puts "locked" } }
        Thread.pass until thread.stop?
        mutex.unlock
        thread.join(#{EnvUtil.apply_timeout_scale(5)}) || exit!
      end)
      mutex.unlock
    RUBY
  end

  def test_child_hands_the_lock_to_a_fiber_of_the_thread_that_forked
    omit "no fork" unless Process.respond_to?(:fork)
    assert_in_out_err(["-r#{__dir__}/scheduler"], <<~RUBY, %w[child parent])
      Fiber.set_scheduler(Scheduler.new)
      mutex = Thread::Mutex.new
      name = "parent"
      Fiber.schedule { mutex.synchronize { sleep 0 } }
      Fiber.schedule { mutex.synchronize { puts name } }
      Process.wait(fork do
        name = "child"
        Thread.new { exit! if sleep #{EnvUtil.apply_timeout_scale(5)} }
      end)
    RUBY
  end
end
