# frozen_string_literal: true

require_relative "helper"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

# What an extension may do with the result of rb_thread_current.
class TestBuiltinSchedulerIdentityInC < BuiltinSchedulerTest
  def test_it_is_the_real_thread_and_allocates_nothing
    assert_program(<<~RUBY, ["[true, 0]"])
      require "-test-/builtin_scheduler"
      ask = -> { before = GC.stat(:total_allocated_objects); [Bug::Scheduler.current_thread, GC.stat(:total_allocated_objects) - before] }
      ask.call
      Fiber.schedule { thread, allocated = ask.call; p [thread.equal?(Thread.main), allocated] }
    RUBY
  end

  def test_its_locals_are_the_callers
    assert_like_threads([[1, 1, nil], [2, 2, nil]]) do
      [1, 2].map do |number|
        start do
          before = Bug::Scheduler.thread_local(current, :number)
          Bug::Scheduler.set_thread_local(current, :number, number) && sleep(0.001)
          [Thread.current[:number], Bug::Scheduler.thread_local(current, :number), before]
        end
      end.map(&:value)
    end
  end

  def test_killing_it_ends_the_caller
    assert_like_threads([nil, :alive]) { [start { Bug::Scheduler.kill_thread(current) && :survived }.value, :alive] }
  end

  def test_waking_it_ends_the_extensions_sleep_and_no_other
    assert_like_threads([:woken, false]) do
      thread = nil
      bystander = start { sleep }
      sleeper = start { (thread = current) && (Bug::Scheduler.wait_for(1000) || :woken) }
      Thread.new { Bug::Scheduler.wake_thread(thread) }.join
      [sleeper.value, bystander.done?].tap { bystander.kill }
    end
  end

  def test_a_wake_up_calls_the_unblock_function_of_a_call_in_a_worker
    [[-> { Thread.current }, :wakeup.to_proc], [-> { current }, Bug::Scheduler.method(:wake_thread)]].each do |name, wake|
      assert_like_threads([nil, false, nil]) do
        reader, = pipe
        [-> { Bug::Scheduler.patient(nil, true) }, -> { Bug::Scheduler.offload(reader.fileno) }, -> { Bug::Scheduler.asking }].map do |work|
          thread = nil
          call = start { (thread = name.call) && work.call }
          wake.call(thread)
          call.value
        end
      end
    end
  end

  def test_its_event_hook_sees_the_caller_alone
    assert_like_threads([[:own], [:other]]) do
      gate = Thread::Queue.new
      first = start { Bug::Scheduler.calls_of(current) { gate.pop && own } }
      second = start { Bug::Scheduler.calls_of(current) { other && gate.pop } }
      gate << true << true
      [first, second].map { _1.value & %i[own other] }
    end
  end

  private

  def current = Bug::Scheduler.current_thread
  def own = true
  def other = true
end
