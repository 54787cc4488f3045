# frozen_string_literal: true

require "test/unit"
require "-test-/scheduler_hooks"
require_relative "scheduler"

class TestFiberNativeHooks < Test::Unit::TestCase
  # The hooks that are written in C add to @calls.
  class Recording < Scheduler
    attr_reader :calls

    def initialize
      super
      @calls = []
    end
  end

  def test_a_hook_is_called_in_place_of_the_method
    assert_equal([[:kernel_sleep, [3600]]], calls_of { Fiber.schedule { sleep 3600 } })
  end

  def test_a_blocking_fiber_reaches_no_hook
    assert_empty(calls_of { sleep 0 })
  end

  def test_ruby_makes_the_call_that_a_hook_declines
    IO.pipe do |reader, writer|
      read = nil
      calls = calls_of do
        Fiber.schedule do
          writer.syswrite("abc")
          read = reader.sysread(5)
        end
      end
      assert_equal "abc", read
      assert_equal [[:write, 3], [:read, 5]], calls
    end
  end

  def test_another_thread_unblocks_through_the_hooks_of_the_waiter
    queue = Thread::Queue.new
    item = nil
    calls = calls_of do
      Fiber.schedule { item = queue.pop }
      Thread.new { queue << :item }.join
    end
    assert_equal :item, item
    assert_equal [[:unblock, queue]], calls
  end

  def test_a_failed_poll_is_a_checkpoint
    assert_equal([[:checkpoint, nil]], calls_of { Fiber.schedule { Thread::Queue.new.pop(timeout: 0) } })
  end

  def test_hooks_end_with_their_scheduler
    successor = nil
    calls_of do
      Fiber.set_scheduler(successor = Recording.new)
      Fiber.schedule { sleep 0 }
    end
    assert_empty successor.calls
  end

  def test_hooks_need_a_scheduler_that_has_none
    assert_raise_with_message(RuntimeError, /No scheduler/) { Bug::SchedulerHooks.install }
    calls_of { assert_raise_with_message(RuntimeError, /already/) { Bug::SchedulerHooks.install } }
  end

  private

  def calls_of
    Thread.new do
      scheduler = Fiber.set_scheduler(Recording.new)
      Bug::SchedulerHooks.install
      yield
      scheduler.calls
    end.value
  end
end
