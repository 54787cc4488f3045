# frozen_string_literal: true

require "test/unit"
require "tempfile"
require_relative "scheduler"

class TestFiberPwriteHook < Test::Unit::TestCase
  def with_scheduler(kind)
    thread = Thread.new do
      Fiber.set_scheduler(kind.new)
      yield
    end
    assert thread.join(EnvUtil.apply_timeout_scale(10)), "the thread hangs"
  ensure
    thread&.kill
  end

  def test_pwrite_calls_its_hook_with_the_gvl
    status = nil
    scheduler = Class.new(Scheduler)
    scheduler.define_method(:io_pwrite) do |_io, buffer, *|
      status = Thread.current.status
      buffer.size
    end
    Tempfile.create { |file| with_scheduler(scheduler) { Fiber.schedule { file.pwrite("x", 0) } } }
    assert_equal "run", status
  end
end
