# frozen_string_literal: true

require "test/unit"
require "timeout"
require_relative "scheduler"

class TestFiberTimeoutUnwinding < Test::Unit::TestCase
  # A sleep ends at once, with the expiry of the shortest open timeout.
  class ExpiringScheduler < Scheduler
    def open_timeouts = @open_timeouts ||= []

    def timeout_after(duration, klass, message)
      open_timeouts.push([duration, klass, message])
      yield duration
    ensure
      open_timeouts.pop
    end

    def kernel_sleep(*)
      _, klass, message = open_timeouts.min_by(&:first)
      raise klass.new(message) # rubocop:disable Style/RaiseArgs -- it must be a class
    end
  end

  def in_scheduled_fiber
    result = nil
    thread = Thread.new do
      Fiber.set_scheduler(ExpiringScheduler.new)
      Fiber.schedule { result = yield }
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
    result
  ensure
    thread&.kill
  end

  def error_of
    yield
    nil
  rescue StandardError => error
    error
  end

  def test_a_rescue_in_the_block_does_not_stop_the_timeout
    error = in_scheduled_fiber { error_of { Timeout.timeout(0.001, nil, "late") { error_of { sleep } } } }
    assert_instance_of Timeout::Error, error
    assert_equal "late", error.message
  end

  def test_an_outer_timeout_passes_an_inner_one_with_the_same_message
    error = in_scheduled_fiber do
      error_of { Timeout.timeout(0.001) { error_of { Timeout.timeout(0.2) { sleep } } } }
    end
    assert_instance_of Timeout::Error, error
  end

  def test_an_inner_timeout_leaves_the_outer_block_running
    error = in_scheduled_fiber { Timeout.timeout(0.5) { error_of { Timeout.timeout(0.001) { sleep } } } }
    assert_instance_of Timeout::Error, error
  end

  def test_a_given_class_is_raised_in_the_block
    error = in_scheduled_fiber { Timeout.timeout(0.001, IOError) { error_of { sleep } } }
    assert_instance_of IOError, error
  end
end
