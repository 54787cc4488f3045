# frozen_string_literal: true

require_relative "helper"
require "monitor"

class TestBuiltinSchedulerSynchronization < BuiltinSchedulerTest
  def test_queue
    assert_waits(:item) { Thread::Queue.new.then { |queue| [-> { queue.pop }, -> { queue << :item }] } }
    assert_waits(nil) { Thread::Queue.new.then { |queue| [-> { queue.pop }, -> { queue.close }] } }
  end

  def test_sized_queue
    assert_waits(1) { (Thread::SizedQueue.new(1) << 0).then { |queue| [-> { (queue << 1).pop }, -> { queue.pop }] } }
  end

  def test_mutex_and_monitor
    [Thread::Mutex, Monitor].each do |kind|
      assert_waits(:inside) do
        lock = kind.new
        gate = Thread::Queue.new
        start { lock.synchronize { gate.pop } }
        [-> { lock.synchronize { :inside } }, -> { gate.close }]
      end
    end
  end

  def test_condition_variable
    assert_waits(true) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      [-> { mutex.synchronize { condition.wait(mutex, 20) && mutex.owned? } }, -> { condition.signal }]
    end
  end

  def test_thread_value
    assert_waits(:done) do
      gate = Thread::Queue.new
      thread = Thread.new { gate.pop }
      [-> { thread.value }, -> { gate << :done }]
    end
  end

  def test_results_and_argument_errors
    mutex = Thread::Mutex.new
    thread = Thread.new { sleep }
    calls = [0, 0.001, 1 / 1000r, -1, "1", Float::NAN, 1e300, 2**70].product(
      [->(time) { sleep(time).class }, ->(time) { mutex.synchronize { mutex.sleep(time) } },
       ->(time) { pipe.first.wait_readable(time) }, ->(time) { IO.select([], [], [], time) }]
    ) + [0, 0.001, -1, -0.5, "1"].product(
      [->(time) { thread.join(time) }, ->(time) { Thread::Queue.new.pop(timeout: time) },
       ->(time) { (Thread::SizedQueue.new(1) << 1).push(2, timeout: time) }]
    ) + [[2, ->(time) { sleep(1, time) }]]
    results = -> { calls.map { |time, call| outcome { call.call(time) } } }
    assert_in_fibers(results.call) { results.call }
  ensure
    thread&.kill&.join
  end

  def test_endless_limits
    assert_like_threads([:item] * 2) do
      [Float::INFINITY, 2**60].map do |limit|
        queue = Thread::Queue.new
        start { queue.pop(timeout: limit) }.tap { queue << :item }.value
      end
    end
  end

  def test_a_signal_at_the_deadline_counts_once
    assert_in_fibers([true, true]) do
      mutex = Thread::Mutex.new
      condition = Thread::ConditionVariable.new
      start { sleep(0.005) && condition.signal }
      waiter = start do
        signalled = mutex.synchronize { condition.wait(mutex, 0.01) }
        due = now + 0.03
        sleep 0.03
        [!signalled.nil?, now >= due]
      end
      Fiber.blocking { sleep 0.02 }
      waiter.value
    end
  end

  def test_a_lock_is_released_when_its_fiber_ends
    assert_like_threads(true) do
      mutex = Thread::Mutex.new
      start { mutex.lock && sleep(0.01) }
      mutex.synchronize { mutex.owned? }
    end
  end

  def test_locking_against_oneself
    assert_like_threads([ThreadError] * 2) do
      mutex = Thread::Mutex.new
      mutex.synchronize { [outcome { mutex.lock }, outcome { Fiber.new { mutex.lock }.resume }] }
    end
  end

  def test_a_blocking_fiber_waits_for_a_parked_owner
    assert_like_threads(%i[released locked]) do
      mutex = Thread::Mutex.new
      order = []
      start { mutex.synchronize { sleep(0.01) && (order << :released) } }
      Fiber.blocking { mutex.synchronize { order << :locked } }
    end
  end

  def test_the_main_program_queues_for_a_lock_behind_its_own_fiber
    mutex = Thread::Mutex.new
    order = []
    with_scheduler do
      main = Thread.current
      queuing = false
      owner = Thread.new { mutex.synchronize { Thread.pass until queuing && main.stop? } }
      Thread.pass until mutex.locked?
      Fiber.schedule { mutex.synchronize { order << :fiber } }
      queuing = true
      mutex.synchronize { order << :main }
      owner.join
    end
    assert_equal %i[fiber main], order
  end

  def test_wakeups_from_other_threads_while_descriptors_are_watched
    assert_like_threads(2000) do
      reader, writer = pipe
      start { reader.read }
      there, back = Array.new(2) { Thread::Queue.new }
      thread = Thread.new { 2000.times { back << (there.pop + 1) } }
      2000.times.inject(0) { |count, _| (there << count) && back.pop }.tap { thread.join && writer.close }
    end
  end

  def test_a_trap_handler_wakes_a_fiber_and_starts_another
    assert_program(<<~RUBY, %w[locked woken])
      queue = Thread::Queue.new
      trap(:USR1) { Fiber.schedule { Thread::Mutex.new.synchronize { puts "locked" } && 0; sleep 0.01; queue << "woken" } }
      Fiber.schedule { puts queue.pop(timeout: 20) }
      Fiber.schedule { sleep 0.01; Process.kill(:USR1, $$) }
    RUBY
  end

  def test_require_and_autoload_run_once
    with_file do |path|
      File.write("#{path}.rb", "puts 'loading'; sleep 0.01; class Lazy; sleep 0.01; def self.ready = :ready; end")
      assert_program("autoload :Lazy, #{"#{path}.rb".dump}; 3.times { Fiber.schedule { puts Lazy.ready } }", %w[loading ready ready ready])
    end
  end

  def test_busy_fibers_starve_nothing
    near, far = socket_pair
    zero = closing(File.open("/dev/zero"))
    busy = [-> { sleep 0 }, -> { Thread.pass }, -> { zero.sysread(1) }, -> { near.write("x") && far.read(1) },
            -> { far.wait_readable(0) }, -> { IO.select(nil, [near]) }, -> { Fiber.schedule { zero.sysread(1) } && zero.sysread(1) },
            -> { Thread::Queue.new.then { |queue| start { queue.pop }.tap { queue << 1 }.value } }]
    busy.each do |work|
      assert_in_fibers([:stopped, Timeout::Error]) do
        reader, writer = pipe
        stop = false
        spinner = start do
          work.call until stop
          :stopped
        end
        start { stop = reader.read(1) }
        sleep 0.001
        writer.write("x")
        [spinner.value, outcome { Timeout.timeout(0.01) { loop { work.call } } }]
      end
    end
  end

  def test_an_idle_scheduler_does_not_spin
    assert_program(<<~RUBY, %w[true])
      Fiber.schedule do
        pairs = [->(io) { io.write("unread") }, :close.to_proc].map do |disturb|
          UNIXSocket.pair.tap { |near, far| near.wait_readable(0.001) || disturb.call(far) }
        end
        reader, writer = IO.pipe
        start { reader.read }
        p idle?
        [*pairs.flatten, writer].each(&:close)
      end
    RUBY
  end

  def test_main_program_gets_a_mutex_whose_owner_waits_for_a_woken_thread
    assert_program <<~RUBY, ["locked"]
      mutex, requests, replies = Mutex.new, Queue.new, Queue.new
      worker = Thread.new { loop { replies << requests.pop } }
      Thread.pass until worker.stop?
      Fiber.schedule { mutex.synchronize { sleep 0.01; requests << 1; replies.pop } }
      mutex.synchronize { puts "locked" }
    RUBY
  end

  def test_wake_up_reaches_the_wait_that_a_trap_handler_interrupted
    assert_program <<~RUBY, %w[handler item]
      queue = Queue.new
      trap(:USR1) { sleep 0.01 while queue.empty?; puts "handler" }
      Fiber.schedule { sleep 0.01; Process.kill(:USR1, $$); sleep 0.03; queue << "item" }
      puts Enumerator.new { |items| items << queue.pop }.next
    RUBY
  end

  def test_signal_that_comes_while_the_mutex_is_being_unlocked
    assert_program <<~RUBY, ["woken"]
      def scheduler.unblock(*) = super.tap { Thread.pass }
      mutex, condition = Mutex.new, ConditionVariable.new
      Fiber.schedule { mutex.synchronize { sleep 0.01; condition.wait(mutex) }; puts "woken" }
      Fiber.schedule { mutex.synchronize { condition.signal } }
    RUBY
  end

  def test_wake_up_that_comes_while_an_override_waits_for_its_own_lock
    assert_program <<~RUBY, ["item"]
      LOCK, queue = Mutex.new, Queue.new
      def scheduler.block(blocker, *) = (LOCK.synchronize {} unless blocker == LOCK; super)
      Fiber.schedule { LOCK.synchronize { sleep 0.01; queue << "item"; sleep 0.01 } }
      Fiber.schedule { puts queue.pop }
    RUBY
  end

  def test_a_stream_of_new_fibers_starves_no_timer
    assert_program <<~RUBY, ["stopped"]
      stop = false
      Fiber.schedule { sleep 0.01; stop = true }
      Fiber.schedule { Fiber.schedule {} until stop; puts "stopped" }
    RUBY
  end

  def test_the_end_of_a_task_unlocks_for_its_suspended_enumerator
    [Thread::Mutex, Monitor].each do |kind|
      assert_like_threads([1, true, FiberError]) do
        lock = kind.new
        steps = Enumerator.new { |out| lock.synchronize { out << 1 } && (out << 2) }
        first = start { sleep(0) && steps.next }.value
        [first, Timeout.timeout(10) { lock.synchronize { true } }, outcome { steps.next }]
      end
    end
  end

  def test_a_lock_goes_with_its_enumerator_to_the_task_that_is_running_that
    assert_in_fibers([true, 2, false]) do
      lock = Thread::Mutex.new
      first_gate, second_gate = Array.new(2) { Thread::Queue.new }
      steps = Enumerator.new { |out| out << lock.synchronize { (out << 1) && second_gate.pop } }
      first = start { steps.next && first_gate.pop }
      second = start { steps.next }
      first_gate.close && first.value
      [lock.locked?, second_gate.push(2) && second.value, lock.locked?]
    end
  end

  def test_a_forked_child_collects_the_locks_that_its_fiber_held
    omit "needs fork" unless Process.respond_to?(:fork)
    assert_program(<<~RUBY, %w[true])
      Fiber.schedule do
        Thread.current
        $locks = Array.new(2000) { Thread::Mutex.new.lock }
        child = fork
        unless child
          $locks = nil
          4.times { GC.start }
          exit!(true)
        end
        p Process.wait2(child).last.success?
      end
    RUBY
  end

  # Each call gives a literal that has never been evaluated.
  def once_literal = eval('->(part) { /#{part.call}/o }', binding, __FILE__, __LINE__) # rubocop:disable Lint/InterpolationCheck

  def test_a_once_literal_is_evaluated_once
    assert_like_threads([[/1/] * 4, 1]) do
      literal = once_literal
      count = 0
      part = -> { (count += 1).tap { sleep 0.02 } }
      [[*Array.new(3) { start { literal.call(part) } }, Thread.new { literal.call(part) }].map(&:value), count]
    end
  end

  def test_a_once_literal_is_left_to_the_next_fiber_if_the_first_fails
    assert_like_threads([ArgumentError, /second/, /second/]) do
      literal = once_literal
      first = start { literal.call(-> { sleep(0.02) && raise(ArgumentError) }) }
      second = start { literal.call(-> { first.value && "second" }) }
      [second.value && first.value, second.value, literal.call(-> { "third" })]
    end
  end

  def test_a_once_literal_may_enter_itself
    assert_like_threads(/(?-mix:inner)/) { once_literal.then { |literal| literal.call(-> { sleep(0) && literal.call(-> { "inner" }) }) } }
  end
end
