# frozen_string_literal: true

require_relative "helper"
require "monitor"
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

  def test_waking_it_ends_the_extensions_mutex_sleep_but_no_wait_for_a_condition
    assert_like_threads([:woken, [false, false]]) do
      mutex = Thread::Mutex.new
      monitor = Monitor.new
      waiters = []
      bystanders = [start { current && mutex.synchronize { Thread::ConditionVariable.new.wait(mutex) } },
                    start { current && monitor.synchronize { monitor.new_cond.wait } }]
      sleeper = start { mutex.synchronize { Bug::Scheduler.mutex_sleep(mutex, waiters) && :woken } }
      mutex.synchronize { Bug::Scheduler.wake_thread(waiters.first) }
      [sleeper.value, bystanders.map(&:done?)].tap { bystanders.each(&:kill) }
    end
  end

  def test_waking_the_main_program_spares_a_sleep_that_never_asked_for_it
    [:wakeup.to_proc, Bug::Scheduler.method(:wake_thread)].product([[], [1000]]) do |wake, limit|
      assert_main_like_threads(false) do |main|
        reader, writer = pipe
        bystander = start { writer.write("x") && reader.readpartial(1) && (reader.close || Bug::Scheduler.wait_for(1000)) }
        wake_when_asleep(main, wake) { sleep(*limit) }
        bystander.done?.tap { bystander.kill }
      end
    end
  end

  def test_the_main_program_is_woken_beside_a_sleep_that_has_asked_for_it
    [-> { sleep }, -> { current && sleep(1000) }, -> { Bug::Scheduler.wait_for(1000) }].each do |wait|
      assert_main_like_threads(:woken) do |main|
        other = start { current && loop { Bug::Scheduler.wait_for(1000) } }
        wake_when_asleep(main, Bug::Scheduler.method(:wake_thread), &wait)
        other.kill && :woken
      end
    end
  end

  def test_thread_wakeup_touches_no_other_fiber
    assert_main_like_threads(false) do |main|
      bystander = start { current && Bug::Scheduler.wait_for(1000) }
      wake_when_asleep(main, :wakeup.to_proc) { sleep }
      bystander.done?.tap { bystander.kill }
    end
  end

  def test_waking_a_fiber_by_it_spares_the_main_programs_timed_sleep
    assert_main_like_threads([true, nil]) do
      thread = nil
      sleeper = start { (thread = current) && Bug::Scheduler.wait_for(1000) }
      start { sleep(0.01) && Bug::Scheduler.wake_thread(thread) }
      due = now + 0.1
      [sleep(0.1) && now >= due, sleeper.value]
    end
  end

  def test_waking_a_fiber_by_it_spares_the_main_programs_wait_for_a_condition
    assert_main_like_threads(:signalled) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      thread = state = nil
      start do
        (thread = current) && Bug::Scheduler.wait_for(1000)
        sleep 0.01
        mutex.synchronize { (state = :signalled) && condition.signal }
      end
      mutex.synchronize { start { sleep(0.01) && Bug::Scheduler.wake_thread(thread) } && condition.wait(mutex) && state }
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

  def assert_main_like_threads(expected)
    assert_equal [expected], [in_thread { yield Thread.current }], "in threads"
    assert_equal [expected], [with_scheduler { yield Thread.current }], "in fibers"
  end

  # Also lets any other that was woken run.
  def wake_when_asleep(main, wake)
    waker = Thread.new do
      Thread.pass until main.stop?
      wake.call(main)
    end
    yield
    waker.join
    sleep 0.01
  end
end
