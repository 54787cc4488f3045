# frozen_string_literal: true

require_relative "light_helper"

class TestBuiltinSchedulerLight < LightThreadTest
  def test_arguments_and_value
    assert_like_a_thread([[1, [2], 3], [4, 5], (1..20).to_a, 6]) do |klass|
      [klass.new(1, [2], key: 3) { |a, b, key:| [a, b, key] }, klass.start([4, 5]) { |pair| pair },
       klass.new(*1..20) { |*all| all }, klass.fork { 6 }].map(&:value)
    end
  end

  def test_it_is_the_current_thread_of_its_block
    assert_like_a_thread([true, true, true]) do |klass|
      thread = klass.new { [Thread.current, Fiber.new { Thread.current }.resume, Fiber.current.thread] }
      thread.value.map { |seen| seen.equal?(thread) }
    end
  end

  def test_the_creator_goes_on_first
    log = []
    Thread::Light.new { Fiber.blocking { Thread::Light.new { log << :new }.tap { log << :creator } }.join }.join
    assert_equal %i[creator new], log
  end

  def test_a_subclass
    assert_like_a_thread([[:local, :variable, "name", 2], [nil, nil, nil, 1]]) do |klass|
      subclass = Class.new(klass) do
        def initialize(number)
          self[:key] = :local
          thread_variable_set(:key, :variable)
          self.name = "name"
          super(number + 1)
        end
      end
      body = proc { |number| [Thread.current[:key], Thread.current.thread_variable_get(:key), Thread.current.name, number] }
      [subclass.new(1, &body), subclass.start(1, &body)].map(&:value)
    end
  end

  def test_bad_use
    assert_like_a_thread([ThreadError, ArgumentError, ThreadError, ThreadError, ThreadError, TypeError]) do |klass|
      [outcome { klass.new }, outcome { klass.start }, outcome { Class.new(klass) { def initialize = nil }.new }, # rubocop:disable Lint/MissingSuper
       outcome { klass.new { nil }.join.send(:initialize) { nil } }, klass.new { outcome { Thread.current.join } }.value,
       outcome { klass.new { nil }.join.join("1") }]
    end
  end

  def test_status
    assert_like_a_thread(["run", "sleep", nil, "aborting", false, nil]) do |klass|
      gate = Thread::Queue.new
      seen = []
      thread = klass.new do
        seen << Thread.current.status
        gate.pop
      ensure
        seen << Thread.current.status
      end
      seen << asleep(thread).status << thread.join(0.001)
      thread.kill.join
      failed = quiet(klass) { raise IOError }
      outcome { failed.join }
      seen << thread.status << failed.status
    end
  end

  def test_every_joiner_gets_the_error
    assert_like_a_thread([IOError] * 4) do |klass|
      gate = Thread::Queue.new
      thread = quiet(klass) { gate.pop || raise(IOError) }
      joiners = [Thread, klass, klass].map { |kind| asleep(kind.new { outcome { thread.join } }) }
      gate.close
      joiners.map(&:value) << outcome { thread.value }
    end
  end

  def test_jumps_do_not_leave_it
    assert_like_a_thread([LocalJumpError, LocalJumpError, UncaughtThrowError, FiberError]) do |klass|
      [quiet(klass) { break }, quiet(klass) { return 1 }, catch(:out) { quiet(klass) { throw :out } }, quiet(klass) { Fiber.yield }]
        .map { |thread| outcome { thread.join } }
    end
  end

  def test_raise_kill_and_wakeup
    assert_like_a_thread([IOError, nil, :woken, nil]) do |klass|
      threads = Array.new(3) { asleep(klass.new { outcome { sleep && :woken } }) }
      threads.zip([[:raise, IOError], [:kill], [:wakeup]]) { |thread, call| thread.send(*call) }
      [*threads, klass.new { Thread.exit || :survived }].map(&:value)
    end
  end

  def test_killed_before_it_has_run
    log = []
    assert_nil Thread::Light.new { Fiber.blocking { Thread::Light.new { log << :ran }.kill }.value }.value
    assert_empty log
  end

  def test_an_interrupt_that_is_left_over_changes_nothing
    assert_program_like_a_thread(<<~RUBY, %w[first])
      Thread.report_on_exception = false
      gate = Queue.new
      thread = T.new { Thread.handle_interrupt(RuntimeError => :never) { gate.pop } }
      Thread.pass until thread.stop?
      %w[first second].each { thread.raise(_1) }
      gate.close
      Thread.pass while thread.alive?
      begin thread.join; rescue; puts $!.cause&.message || $!.message; end
    RUBY
  end

  def test_it_inherits_masks_group_priority_and_storage
    assert_like_a_thread([true, -1, :stored, nil, true]) do |klass|
      group = ThreadGroup.new.add(Thread.current)
      Thread.current.priority = -1
      Thread.current[:key] = Fiber[:key] = :stored
      gate = Thread::Queue.new
      thread = Thread.handle_interrupt(IOError => :never) do
        klass.new { gate.pop || [Thread.current.group == group, Thread.current.priority, Fiber[:key], Thread.current[:key], Thread.pending_interrupt?] }
      end
      thread.raise(IOError)
      gate.close
      thread.value
    end
  end

  def test_pass_is_no_blocking_call
    assert_like_a_thread([:passed, IOError]) do |klass|
      log = []
      klass.new do
        Thread.handle_interrupt(IOError => :on_blocking) do
          Thread.current.raise(IOError)
          Thread.pass
          log << :passed << outcome { sleep }
        end
      end.value
    end
  end

  def test_a_frozen_group_refuses_it
    assert_like_a_thread(ThreadError) do |klass|
      klass.new { ThreadGroup.new.add(Thread.current).freeze && outcome { klass.new { nil } } }.value
    end
  end

  def test_its_mutexes_are_released
    assert_like_a_thread([true, false]) do |klass|
      mutex = Thread::Mutex.new
      [klass.new { mutex.lock.owned? }.value, mutex.synchronize { nil } || mutex.locked?]
    end
  end

  def test_timeout_reaches_a_wait_and_a_computation
    assert_like_a_thread([Timeout::Error] * 2) do |klass|
      [proc { sleep }, proc { nil while klass }].map { |body| klass.new { outcome { Timeout.timeout(0.01, &body) } }.value }
    end
  end

  def test_under_another_scheduler
    require_relative "../scheduler"
    log = []
    in_thread do
      Fiber.set_scheduler(Scheduler.new)
      gate = Thread::Queue.new
      Fiber.schedule { log << Thread::Light.new { gate.pop }.value }
      Fiber.schedule { gate << :value }
    end
    assert_equal [:value], log
  end

  def test_one_that_computes_gives_way
    spinner = Thread::Light.new { nil while self }
    assert_equal(:ran, in_thread { Thread::Light.new { sleep(0.001) && :ran }.value })
  ensure
    spinner.kill.join
  end

  def test_priority_sets_the_length_of_a_slice
    counts = [0, 0]
    turns = []
    gate = Thread::Queue.new
    threads = [3, -3].each_with_index.map do |priority, index|
      thread = Thread::Light.new do
        gate.pop
        while turns.size < 20
          counts[index] += 1
          turns << index if turns.last != index
        end
      end
      thread.tap { thread.priority = priority }
    end
    gate.close
    threads.each(&:join)
    assert_operator counts.first, :>, counts.last * 2
  end

  def test_scheduler
    needs_method(Fiber::BuiltinScheduler, :waits)
    scheduler = Thread::Light.scheduler
    assert_equal [Fiber::BuiltinScheduler, 0.005], [scheduler.class, scheduler.time_slice]
    assert_equal [scheduler, FiberError], Thread::Light.new { [Fiber.scheduler, outcome { Fiber.set_scheduler(nil) }] }.value
    assert_raise(FiberError) { scheduler.close }
    thread = asleep(Thread::Light.new { sleep })
    assert_equal([thread], scheduler.waits.map { |wait| wait[:fiber].thread })
  end

  def test_it_may_schedule_fibers
    needs_method(Fiber.singleton_class, :group)
    assert_equal [1, 2], Thread::Light.new { [Fiber.schedule { 1 }.value, Fiber.group { |group| group.schedule { 2 }.value }] }.value
  end

  def test_the_next_one_replaces_a_killed_hidden_thread
    scheduler = Thread::Light.scheduler
    sleeper = asleep(Thread::Light.new { sleep })
    scheduler.thread.kill.join
    assert_equal [false, 1], [sleeper.status, Thread::Light.new { 1 }.value]
    assert_not_same scheduler, Thread::Light.scheduler
  end

  def test_an_extension_keeps_data_with_it
    assert_program_like_a_thread(<<~RUBY, %w[0 7])
      require "-test-/builtin_scheduler"
      thread = T.new { sleep }
      p Bug::Scheduler.swap_specific(thread, 7), Bug::Scheduler.swap_specific(thread, 0)
    RUBY
  end

  def test_a_profiler_hears_when_it_runs
    assert_program_like_a_thread(<<~RUBY, ["started ready resumed suspended ready resumed exited"])
      require "-test-/thread/instrumentation"
      Bug::ThreadInstrumentation.register_callback(false)
      gate = Queue.new
      thread = T.new { gate.pop }
      sleep 0.01 until thread.stop?
      gate.close
      thread.join
      sleep 0.05
      events = Bug::ThreadInstrumentation.unregister_callback.filter_map { |owner, event| event if owner == thread }
      puts [*events.first(4), *events.grep_v(:suspended).last(3)].join(" ")
    RUBY
  end

  def test_it_is_collected_and_survives_the_collector
    assert_program_like_a_thread(<<~RUBY, %w[true true])
      gate = Queue.new
      threads = Array.new(20) { |n| T.new("x" * n) { |text| Thread.current[:text] = text; gate.pop; Thread.current[:text].size } }
      GC.verify_compaction_references(expand_heap: true, toward: :empty) if GC.respond_to?(:compact)
      gate.close
      GC.stress = true
      p threads.map(&:value) == [*0...20] && T.new { 1 }.value == 1
      GC.stress = false
      500.times { T.new { nil }.join }
      GC.start
      p ObjectSpace.each_object(Thread).count < 100
    RUBY
  end
end
