# frozen_string_literal: true

require "test/unit"
require_relative "scheduler"

class TestFiberPushDeadline < Test::Unit::TestCase
  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_push_takes_the_room_that_it_was_woken_for
    queue = Thread::SizedQueue.new(1) << :old
    result = nil
    late = Class.new(Scheduler)
    late.define_method(:block) do |_blocker, timeout|
      queue.pop
      Fiber.blocking { sleep(timeout * 2) }
    end
    late.define_method(:unblock) { |*| nil }
    with_scheduler(late) { Fiber.schedule { result = queue.push(:new, timeout: 0.01) } }
    assert_same queue, result
    assert_equal :new, queue.pop(true)
  end
end
