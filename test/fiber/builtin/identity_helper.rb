# frozen_string_literal: true

require_relative "helper"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

# What the tests of a scheduled fiber's Thread share.
class IdentityTest < BuiltinSchedulerTest
  # Runs the block up to its first wait, and returns its Thread.current.
  def launch
    thread = nil
    body = proc do
      (thread = Thread.current).report_on_exception = false
      yield
    end
    Fiber.scheduler ? Fiber.schedule(&body) : Thread.new(&body).then { |runner| Thread.pass until runner.stop? }
    assert_not_same Thread.current, thread
    thread
  end

  # Yields a thread that waits in `parked`, and ends it afterwards.
  # An override of a hook adds frames of its own.
  def assert_frames(expected, &) = assert_equal([expected] * 2, [in_thread(&), scheduled(&)])

  def with_parked(&)
    gate = Thread::Queue.new
    thread = launch { parked(gate) }
    yield thread, gate
  ensure
    gate.close
    outcome { thread&.join }
  end

  def parked(gate) = gate.pop
  def elsewhere(&) = Thread.new { outcome(&) }.value

  # For what a task need not be able to do, so long as it says so.
  def assert_like_threads_or_refused(expected, &)
    assert_equal expected, in_thread(&), "in threads"
    seen = scheduled do
      yield
    rescue ThreadError, NotImplementedError => error
      error
    end
    seen.is_a?(Exception) ? assert_match(/fiber/i, seen.message) : assert_equal(expected, seen)
  end
end
