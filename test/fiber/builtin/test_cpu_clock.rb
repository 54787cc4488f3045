# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerCPUClock < BuiltinSchedulerTest
  def setup
    super
    omit "needs a CPU clock for each thread" unless defined?(Process::CLOCK_THREAD_CPUTIME_ID)
  end

  def test_each_is_charged_for_its_own_work
    assert_like_threads(true) do
      gate = Thread::Queue.new
      idle = start { used { gate.pop } }
      busy = start { used { work } }.value
      gate << true
      idle.value < busy / 2
    end
  end

  def test_the_main_programs_clock_leaves_the_fibers_out_and_never_goes_back
    in_thread do
      work
      before = cpu_time
      scheduler = Fiber.set_scheduler(:builtin)
      busy = nil
      Fiber.schedule { busy = used { work } }
      during = cpu_time
      scheduler.close
      assert_operator during - before, :<, busy / 2
      assert_operator before, :<=, during
      assert_operator during, :<=, cpu_time
    end
  end

  private

  def cpu_time = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
  def used = cpu_time.then { |before| yield && (cpu_time - before) }
  def work = cpu_time.then { |before| (nil while cpu_time < before + 0.1) || true }
end
