# frozen_string_literal: true

require "test/unit"

class TestFiberQueueWithoutTimeout < Test::Unit::TestCase
  # The names of the C methods that the block calls until it has to wait.
  def calls_before_waiting(&)
    calls = []
    trace = TracePoint.new(:c_call) { |point| calls << point.method_id }
    thread = Thread.new { trace.enable(target_thread: Thread.current, &) }
    Thread.pass until thread.stop?
    assert_predicate thread, :alive?
    calls.dup
  ensure
    thread&.kill&.join
  end

  def test_pop_compares_nothing
    queue = Thread::Queue.new
    assert_not_include calls_before_waiting { queue.pop }, :==
  end

  def test_push_compares_nothing
    queue = Thread::SizedQueue.new(1) << 1
    assert_not_include calls_before_waiting { queue << 2 }, :==
  end
end
