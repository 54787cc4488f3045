# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerCancellation < BuiltinSchedulerTest
  def waits
    [-> { sleep }, -> { pipe.first.read }, -> { Thread::Queue.new.pop }, -> { IO.select([pipe.first]) },
     -> { Enumerator.new { sleep }.next }, -> { Fiber.new { Fiber.new { sleep }.resume }.resume }]
  end

  def test_raise_and_kill_end_any_wait
    { cancel: RuntimeError, kill: nil }.each do |action, result|
      assert_like_threads([[result, :cleaned]] * waits.size) do
        waits.map do |wait|
          cleaned = nil
          target = start do
            wait.call
            :went_on
          ensure
            cleaned = sleep(0.001) && :cleaned
          end
          target.send(action)
          [target.value, cleaned]
        end
      end
    end
  end

  def test_raise_and_kill_from_another_thread
    assert_like_threads([RuntimeError, nil]) do
      %i[cancel kill].map { |action| start { sleep }.tap { |target| Thread.new { target.send(action) }.join }.value }
    end
  end

  def test_the_target_has_reacted_when_the_main_program_goes_on
    with_scheduler do
      fiber = Fiber.schedule { sleep }
      assert_same fiber, fiber.kill
      assert_not_predicate fiber, :alive?
      assert_raise(FiberError) { fiber.raise("late") }
    end
  end

  def test_raise_and_kill_of_a_resumed_fiber
    assert_in_fibers([RuntimeError, :went_on]) do
      [->(fiber) { fiber.raise("stop") }, :kill.to_proc].map do |action|
        inner = Fiber.new { sleep }
        start { inner.resume || :went_on }.tap { action.call(inner) }.value
      end
    end
  end

  def test_timeout_ends_any_wait
    assert_like_threads([Timeout::Error] * waits.size) { waits.map { |wait| outcome { Timeout.timeout(0.005) { wait.call } } } }
  end

  def test_only_a_named_timeout_error_can_be_rescued_inside
    assert_like_threads([Timeout::Error, :rescued]) do
      [nil, Timeout::Error].map do |error|
        outcome { Timeout.timeout(0.005, error) { outcome { sleep } && :rescued } }
      end
    end
  end

  def test_nested_timeouts_tell_whose_they_are
    assert_like_threads([:inner, Timeout::Error]) do
      [[20, 0.005], [0.005, 20]].map do |outer, inner|
        outcome { Timeout.timeout(outer) { outcome { Timeout.timeout(inner) { sleep } } && :inner } }
      end
    end
  end

  def test_a_timeout_in_an_abandoned_enumerator_stays_with_the_task
    assert_like_threads([ArgumentError, :fine]) do
      late = outcome do
        Enumerator.new { |out| Timeout.timeout(0.02, ArgumentError) { out << 1 } }.next
        GC.start
        sleep 10
      end
      [late, sleep(0.001) && :fine]
    end
  end

  def test_timeouts_may_end_in_another_order_than_they_began
    assert_like_threads([2, :fine, ArgumentError]) do
      steps = Enumerator.new { |out| Timeout.timeout(600) { out << 1 } && (out << 2) }
      Timeout.timeout(600) { steps.next }
      [steps.next, sleep(0.001) && :fine, outcome { Timeout.timeout(0.001, ArgumentError) { sleep 10 } }]
    end
  end

  def test_a_timeout_does_not_follow_its_enumerator_to_another_task
    assert_in_fibers([ArgumentError, :finished]) do
      gate = Thread::Queue.new
      steps = Fiber.new { Timeout.timeout(0.01, ArgumentError) { Fiber.yield || gate.pop } }
      steps.resume
      other = start { steps.resume }
      [outcome { sleep 10 }, (gate << :finished) && other.value]
    end
  end

  def test_an_item_beats_a_timeout_that_is_also_due
    assert_in_fibers(:item) do
      queue = Thread::Queue.new
      start { sleep(0.005) && (queue << :item) }
      waiter = start { Timeout.timeout(0.01) { queue.pop } }
      Fiber.blocking { sleep 0.02 }
      waiter.value
    end
  end

  def test_a_woken_waiter_that_is_cancelled_leaves_the_item
    assert_in_fibers([RuntimeError, :item]) do
      queue = Thread::Queue.new
      waiters = Array.new(2) { start { queue.pop } }
      queue << :item
      waiters.first.cancel
      waiters.map(&:value)
    end
  end

  def test_cancelled_while_taking_the_lock_back
    assert_like_threads([RuntimeError, true, false]) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      owned = nil
      waiter = start do
        mutex.synchronize do
          condition.wait(mutex)
        ensure
          owned = mutex.owned?
        end
      end
      mutex.synchronize { condition.signal && sleep(0.01) && (waiter.cancel || sleep(0.01)) }
      [waiter.value, owned, mutex.locked?]
    end
  end

  def test_handle_interrupt_defers
    { cancel: RuntimeError, kill: nil }.each do |action, result|
      assert_like_threads([result, [:item]]) do
        queue = Thread::Queue.new
        seen = []
        target = start { Thread.handle_interrupt(Object => :never) { seen << queue.pop } && sleep }
        target.send(action)
        queue << :item
        [target.value, seen]
      end
    end
  end

  def test_handle_interrupt_defers_a_timeout
    assert_like_threads([Timeout::Error, true]) do
      pending = nil
      result = outcome do
        Timeout.timeout(0.005) { Thread.handle_interrupt(Object => :never) { pending = 1000.times.any? { sleep(0.01) && Thread.pending_interrupt? } } }
      end
      [result, pending]
    end
  end

  def test_masks_stay_with_their_fiber
    assert_like_threads(Timeout::Error) do
      gate = Thread::Queue.new
      start { Thread.handle_interrupt(Object => :never) { gate.pop } }
      outcome { Timeout.timeout(0.005) { sleep } }.tap { gate.close }
    end
  end

  def test_last_status_stays_with_its_fiber
    assert_like_threads([1, 2, nil]) do
      gate = Thread::Queue.new
      strands = [1, 2].map { |code| start { system("exit #{code}") || gate.pop || Process.last_status.exitstatus } }
      sleep 0.001 until gate.num_waiting == 2
      gate.close
      [*strands.map(&:value), Process.last_status]
    end
  end

  def test_enumerators_and_own_fibers_pass_their_values
    assert_like_threads([[0, 1], [0, 1], :back, FiberError]) do
      enumerator = Enumerator.new { |out| 2.times { |step| sleep(0.001) && (out << step) } }
      fiber = Fiber.new { 2.times { |step| sleep(0.001) && Fiber.yield(step) } }
      [Array.new(2) { enumerator.next }, Array.new(2) { fiber.resume },
       Fiber.new { sleep(0.001) && :back }.transfer, outcome { Fiber.yield }]
    end
  end

  def test_an_enumerator_of_the_main_program_lets_fibers_run
    with_scheduler do
      queue = Thread::Queue.new
      Fiber.schedule { sleep(0.001) && (queue << :item) }
      assert_equal :item, Enumerator.new { |out| out << queue.pop }.next
    end
  end

  def test_waits_in_callbacks_from_c
    assert_like_threads([[1, 2, 3], "b"]) do
      [[3, 1, 2].sort { |a, b| sleep(0.001) && (a <=> b) }, "a".sub("a") { sleep(0.001) && "b" }]
    end
  end

  def test_nested_schedule_returns_to_its_caller_first
    order = []
    with_scheduler do
      Fiber.schedule { sleep(0) && (order << :bystander) }
      Fiber.schedule do
        Fiber.schedule { (order << :child) && sleep(0) && (order << :child_again) }
        order << :parent
      end
      order << :main
    end
    assert_equal %i[child parent main bystander child_again], order
  end

  def test_a_parked_fiber_cannot_be_switched_to
    with_scheduler do
      main = Fiber.current
      parked = Fiber.schedule { sleep }
      Fiber.schedule { [parked, main].product(%i[transfer resume]) { |fiber, how| assert_raise(FiberError) { fiber.send(how) } } }
      parked.kill
    end
  end

  def test_timeout_of_the_main_program_passes_a_blocking_fiber_by
    assert_program <<~RUBY, %w[main fiber]
      gate = Queue.new
      Fiber.schedule { sleep 0; Fiber.blocking { puts gate.pop } }
      begin
        Timeout.timeout(0.02) { scheduler.run }
      rescue Timeout::Error
        puts "main"
        gate << "fiber"
      end
    RUBY
  end
end
